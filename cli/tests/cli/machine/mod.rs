//! `doctor`, `plan` and `setup`, on a made-up machine whose `sys` and `proc` are under `m/`.

mod doctor;
mod plan;
mod setup;

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::sandbox::Sandbox;

/// The machine's pool of 2 MiB huge pages.
const POOL: &str = "sys/kernel/mm/hugepages/hugepages-2048kB";

/// Two nodes of two L3 groups of four cores. Core `n` has the CPUs `n` and `n + 16`.
fn fake_server() -> Sandbox {
    let s = Sandbox::new();
    set(&s, "sys/devices/system/cpu/online", "0-31");
    let cpus_of = |first: u32, last: u32| format!("{first}-{last},{}-{}", first + 16, last + 16);
    for cpu in 0..32 {
        let (path, core) = (format!("sys/devices/system/cpu/cpu{cpu}"), cpu % 16);
        set(&s, &format!("{path}/topology/thread_siblings_list"), format!("{core},{}", core + 16));
        set(&s, &format!("{path}/topology/core_siblings_list"), cpus_of(core & !7, core | 7));
        for (index, level, cpus) in
            [(2, 2, cpus_of(core, core)), (3, 3, cpus_of(core & !3, core | 3))]
        {
            set(&s, &format!("{path}/cache/index{index}/level"), level);
            set(&s, &format!("{path}/cache/index{index}/shared_cpu_list"), cpus);
        }
    }
    for node in [0, 1] {
        let path = format!("sys/devices/system/node/node{node}");
        set(&s, &format!("{path}/cpulist"), cpus_of(node * 8, node * 8 + 7));
        set(&s, &format!("{path}/hugepages/hugepages-2048kB/nr_hugepages"), 4);
    }
    set(&s, &format!("{POOL}/nr_hugepages"), 8);
    set(&s, "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages", 0);
    set(&s, "sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never");
    set(&s, "proc/meminfo", "MemTotal:       67108864 kB\nMemAvailable:   46137344 kB");
    set(&s, "proc/sys/kernel/osrelease", "6.8.0-45-generic");
    set(&s, "proc/self/status", "CapEff:\t0000000000000000\nCpus_allowed_list:\t0-31");
    set_limits(&s, "65536 65536", "unlimited unlimited");
    s
}

/// Writes a file of the fake machine.
fn set(s: &Sandbox, file: &str, value: impl std::fmt::Display) {
    s.write(&format!("m/{file}"), format!("{value}\n"));
}

fn add_link(s: &Sandbox, name: &str, target: &str) {
    let path = s.path("m").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::create_dir_all(s.path("m").join(target)).unwrap();
    symlink("../".repeat(name.matches('/').count()) + target, path).unwrap();
}

fn set_limits(s: &Sandbox, files: &str, memlock: &str) {
    let text = format!("Max open files    {files} files\nMax locked memory   {memlock} bytes");
    set(s, "proc/self/limits", text);
}

/// Adds a PCI function below the root port `port`, and returns its directory.
fn add_pci(s: &Sandbox, port: &str, address: &str, node: i32, vendor: &str, class: &str) -> String {
    let port = format!("sys/devices/pci0000:00/0000:00:{port}");
    set(s, &format!("{port}/vendor"), "0x1022");
    let path = format!("{port}/0000:{address}");
    add_link(s, &format!("sys/bus/pci/devices/0000:{address}"), &path);
    set(s, &format!("{path}/vendor"), vendor);
    set(s, &format!("{path}/class"), class);
    set(s, &format!("{path}/numa_node"), node);
    for which in ["current", "max"] {
        set(s, &format!("{path}/{which}_link_speed"), "16.0 GT/s PCIe");
        set(s, &format!("{path}/{which}_link_width"), 4);
    }
    path
}

fn add_gpu(s: &Sandbox, port: &str, address: &str, node: i32) -> String {
    add_pci(s, port, address, node, "0x10de", "0x030200")
}

/// Adds the controller `nvme<number>`, and returns its PCI function's directory.
fn add_nvme(s: &Sandbox, number: u32, port: &str, node: i32) -> String {
    let function = add_pci(s, port, &format!("4{number}:00.0"), node, "0x144d", "0x010802");
    let path = format!("{function}/nvme/nvme{number}");
    add_link(s, &format!("sys/class/nvme/nvme{number}"), &path);
    set(s, &format!("{path}/model"), "Swift 9   ");
    set(s, &format!("{path}/state"), "live");
    function
}

/// Puts the sandbox's `drive/` on a RAID of one partition of a multipath namespace of `nvme<number>`.
fn mount_on(s: &Sandbox, number: u32) {
    let device = fs::metadata(s.path("drive")).unwrap().dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let (raid, subsystem) = ("sys/devices/virtual/block/md0", "sys/devices/virtual/nvme-subsys0");
    add_link(s, &format!("sys/dev/block/{major}:{minor}"), raid);
    add_link(s, &format!("{raid}/slaves/nvme0n1p1"), &format!("{subsystem}/nvme0n1/nvme0n1p1"));
    set(s, &format!("{subsystem}/nvme0n1/nvme0n1p1/partition"), 1);
    add_link(s, &format!("{subsystem}/nvme0n1/device"), subsystem);
    add_link(s, &format!("{subsystem}/nvme{number}"), &format!("sys/class/nvme/nvme{number}"));
}
