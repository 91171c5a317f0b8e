//! `tutti setup`: reserves huge pages until the next boot, and reports how many the kernel gave.

use std::collections::BTreeMap;

use serde::Serialize;
use tutti::{ByteSize, Code, Result};

use crate::failure::{CommandResult, Failure};
use crate::machine::huge_pages::HugePagePool;
use crate::machine::poll_queues;
use crate::machine::sysroot::SysRoot;
use crate::output::{Format, log, table};

/// One part in this many of the machine's memory is left available. Otherwise the kernel would turn
/// all free memory into huge pages, and then kill processes for lack of memory.
const RESERVE_DIVISOR: u64 = 16;

#[derive(clap::Args)]
pub(crate) struct Setup {
    /// The total number of huge pages that the pool should have
    #[arg(long, value_name = "N")]
    hugepages: u64,
    /// If fewer pages than this can be had, restore the pool and fail [default: N]
    #[arg(long, value_name = "M")]
    min_pages: Option<u64>,
    /// The size of a page, such as 1GiB
    #[arg(long, value_name = "SIZE", default_value = "2MiB")]
    page_size: ByteSize,
    /// Resize only this NUMA node's pool
    #[arg(long)]
    node: Option<u32>,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    root: SysRoot,
    #[command(flatten)]
    format: Format,
}

/// Every number but `page_bytes` and `poll_queues` is a count of pages.
#[derive(Serialize)]
struct Report {
    dry_run: bool,
    file: String,
    page_bytes: u64,
    requested: u64,
    minimum: u64,
    before: u64,
    /// What to ask the kernel for: `requested`, or less if memory is short.
    asked: u64,
    /// `None` if the kernel was not asked.
    granted: Option<u64>,
    after: u64,
    enough: bool,
    nodes: BTreeMap<u32, u64>,
    boot_parameters: String,
    /// For each NVMe drive, or `None` if the driver is not loaded.
    poll_queues: Option<u32>,
}

impl Setup {
    pub(crate) fn run(self) -> CommandResult {
        let (requested, minimum) = (self.hugepages, self.min_pages.unwrap_or(self.hugepages));
        if minimum > requested {
            let cause =
                format!("--min-pages is {minimum}; it cannot exceed --hugepages {requested}");
            return Err(Failure::Usage(cause));
        }
        let pool = self.pool()?;
        let before = pool.size()?;
        let asked = requested.min(before.saturating_add(self.spare_bytes() / pool.page_bytes));
        let resize = || if asked == before { Ok(before) } else { pool.resize(asked) };
        let granted = (!self.dry_run && asked >= minimum).then(resize).transpose()?;
        let enough = granted.unwrap_or(asked) >= minimum;
        let after = match granted {
            Some(granted) if !enough && granted != before => pool.resize(before)?,
            granted => granted.unwrap_or(before),
        };
        let report = Report {
            dry_run: self.dry_run,
            file: pool.file().display().to_string(),
            page_bytes: pool.page_bytes,
            requested,
            minimum,
            before,
            asked,
            granted,
            after,
            enough,
            nodes: self.nodes(),
            boot_parameters: self.boot_parameters(),
            poll_queues: poll_queues::configured(&self.root),
        };
        self.format.print(&report, || report.text())?;
        match report.shortfall() {
            Some(cause) if !enough && !self.dry_run => {
                return Err(Code::ResourceExhausted.error(cause).into());
            }
            Some(cause) => log("warning", &cause),
            None => {}
        }
        Ok(())
    }

    fn pool(&self) -> Result<HugePagePool> {
        let nodes = self.root.nodes();
        let mut pools = match (self.node, nodes.iter().find(|node| Some(node.0) == self.node)) {
            (None, _) => HugePagePool::all(&self.root),
            (_, Some((_, directory))) => HugePagePool::under(directory),
            (Some(node), None) => {
                let cause = format!("there is no NUMA node {node}; `tutti plan` lists them");
                return Err(Code::NotFound.error(cause));
            }
        };
        if let Some(index) = pools.iter().position(|pool| pool.page_bytes == self.page_size.0) {
            return Ok(pools.swap_remove(index));
        }
        let sizes: Vec<_> = pools.iter().map(|pool| page_size_name(pool.page_bytes)).collect();
        let remedy = match sizes.is_empty() {
            true => "mount sysfs, or use a kernel built with CONFIG_HUGETLBFS".into(),
            false => format!("pass --page-size {}", sizes.join(" or ")),
        };
        Err(Code::Unsupported.error(format!("there are no pages of {}; {remedy}", self.page_size)))
    }

    fn spare_bytes(&self) -> u64 {
        let reserve = self.root.memory_bytes("MemTotal").unwrap_or(0) / RESERVE_DIVISOR;
        self.root.memory_bytes("MemAvailable").map_or(u64::MAX, |free| free.saturating_sub(reserve))
    }

    fn nodes(&self) -> BTreeMap<u32, u64> {
        let size = |(node, directory): (u32, std::path::PathBuf)| {
            let mut pools = HugePagePool::under(&directory).into_iter();
            Some((node, pools.find(|pool| pool.page_bytes == self.page_size.0)?.size().ok()?))
        };
        self.root.nodes().into_iter().filter_map(size).collect()
    }

    fn boot_parameters(&self) -> String {
        let size = page_size_name(self.page_size.0);
        let node = self.node.map(|node| format!("{node}:")).unwrap_or_default();
        format!("hugepagesz={} hugepages={node}{}", size.trim_end_matches("iB"), self.hugepages)
    }
}

/// A page size as one word, such as `2MiB`.
fn page_size_name(bytes: u64) -> String {
    ByteSize(bytes).to_string().replace(' ', "")
}

impl Report {
    fn pages(&self, pages: u64) -> String {
        format!("{pages} ({})", ByteSize(pages.saturating_mul(self.page_bytes)))
    }

    fn text(&self) -> String {
        let mut rows = vec![
            ("page size", ByteSize(self.page_bytes).to_string()),
            ("before", self.pages(self.before)),
            ("requested", format!("{}, at least {}", self.pages(self.requested), self.minimum)),
        ];
        rows.push(match self.granted {
            Some(granted) => ("granted", self.pages(granted)),
            None if self.enough && self.asked != self.before => {
                ("dry run", format!("would write {} to {}", self.asked, self.file))
            }
            None => (if self.dry_run { "dry run" } else { "granted" }, "no change".into()),
        });
        let nodes = self.nodes.iter().map(|(node, pages)| format!("; node {node} has {pages}"));
        rows.push(("now", self.pages(self.after) + &nodes.collect::<String>()));
        rows.push(("at boot", format!("give the kernel `{}`", self.boot_parameters)));
        rows.extend(self.poll_queues.map(|count| match count {
            0 => {
                ("polling", format!("off; for raw drives and passthrough, {}", poll_queues::REMEDY))
            }
            _ => ("polling", format!("`nvme.poll_queues` is {count}")),
        }));
        table(&rows.into_iter().map(|(key, text)| vec![key.into(), text]).collect::<Vec<_>>(), &[])
    }

    /// Why there are fewer pages than requested, and the remedy.
    fn shortfall(&self) -> Option<String> {
        let Self { requested, asked, .. } = self;
        match self.granted {
            Some(granted) if granted < *asked => Some(format!(
                "the kernel found {granted} of {requested} pages, as free memory is fragmented; \
                 ask for fewer, or reserve them at boot with `{}`",
                self.boot_parameters
            )),
            _ if asked < requested => Some(format!(
                "the available memory allows {asked} of {requested} pages; ask for fewer, or stop \
                 other programs"
            )),
            _ => None,
        }
    }
}
