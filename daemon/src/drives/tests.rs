use std::os::unix::fs::symlink;
use std::sync::Arc;

use rustix::fs::{Dev, FileType, makedev};
use tempfile::TempDir;

use super::*;
use crate::config::tests::read;

/// A sysfs tree, a table of device nodes and a table of mounts.
#[derive(Clone)]
struct FakeSystem {
    root: Arc<TempDir>,
    nodes: HashMap<PathBuf, (FileType, Dev)>,
    mounts: Arc<Mutex<BTreeMap<PathBuf, Dev>>>,
}

impl System for FakeSystem {
    fn sysfs(&self) -> &Path {
        self.root.path()
    }

    fn node(&self, path: &Path) -> io::Result<(FileType, Dev)> {
        self.nodes.get(path).copied().ok_or(io::ErrorKind::NotFound.into())
    }

    fn mounted(&self, path: &Path) -> io::Result<Option<Dev>> {
        Ok(self.mounts.lock().get(path).copied())
    }

    fn mount(&self, device: &Path, path: &Path) -> io::Result<()> {
        self.node(device).map(|(_, number)| _ = self.mounts.lock().insert(path.into(), number))
    }

    fn unmount(&self, path: &Path) -> io::Result<()> {
        self.mounts.lock().remove(path).map(drop).ok_or(io::ErrorKind::InvalidInput.into())
    }
}

/// The sysfs directories of the first drive's PCI function and namespace.
const FIRST: &str = "bus/pci/devices/0000:01:00.0";
const FIRST_DISK: &str = "bus/pci/devices/0000:01:00.0/nvme/nvme5/nvme2n7";

impl FakeSystem {
    /// Two drives whose names match neither each other, nor their order, nor their namespace ids.
    /// The second is behind native multipath.
    fn new() -> Self {
        let root = Arc::new(tempfile::tempdir().unwrap());
        let mut fake = Self { root, nodes: HashMap::new(), mounts: Arc::default() };
        let first = fake.controller(FIRST, "nvme5", 5);
        fake.disk(&format!("{first}/nvme2n1"), 2, 0);
        fake.disk(FIRST_DISK, 1, 1);
        let second = fake.controller("bus/pci/devices/0000:02:00.0", "nvme0", 0);
        fake.disk(&format!("{second}/nvme3c0n1"), 1, 2);
        fake.write(&format!("{second}/nvme3c0n1"), &[("hidden", "1")]);
        fake.disk("class/nvme-subsystem/nvme-subsys0/nvme0n1", 1, 3);
        fake.disk("class/nvme-subsystem/nvme-subsys3/nvme3n1", 1, 4);
        symlink(fake.path(&second), fake.path("class/nvme-subsystem/nvme-subsys3/nvme0")).unwrap();
        fake
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, dir: &str, files: &[(&str, &str)]) {
        for (name, text) in files {
            let path = self.path(dir).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }

    fn device(&mut self, dir: &str, kind: FileType, major: u32, minor: u32) {
        let name = dir.rsplit('/').next().unwrap();
        let (number, event) =
            (format!("{major}:{minor}"), format!("MAJOR={major}\nDEVNAME={name}"));
        self.write(dir, &[("dev", &number), ("uevent", &event)]);
        self.nodes.insert(Path::new("/dev").join(name), (kind, makedev(major, minor)));
    }

    fn controller(&mut self, function: &str, name: &str, minor: u32) -> String {
        self.write(function, &[("resource", "0x00000000fe000000 0x00000000fe003fff 0x140204")]);
        let dir = format!("{function}/nvme/{name}");
        self.write(&dir, &[("state", "live"), ("sqsize", "1023"), ("queue_count", "9")]);
        self.device(&dir, FileType::CharacterDevice, 240, minor);
        dir
    }

    fn disk(&mut self, dir: &str, nsid: u32, minor: u32) {
        self.write(dir, &[("nsid", &nsid.to_string()), ("hidden", "0")]);
        self.write(dir, &[("queue/logical_block_size", "4096")]);
        self.write(dir, &[("queue/max_hw_sectors_kb", "512")]);
        self.device(dir, FileType::BlockDevice, 259, minor);
    }

    /// `first_keys` are added to the first drive's entry in the config.
    fn bring_up(&self, first_keys: &str) -> (Config, Drives) {
        let yaml = format!(
            "accelerators: [{{accel_id: 0, view_root: v0}}, {{accel_id: -1, view_root: host}}]\n\
             nvmes:\n\
             - {{device_id: 0, pci_addr: '0:1:0.0', backing_mount_path: m0, {first_keys}}}\n\
             - {{device_id: 1, pci_addr: '0:2:0.0', backing_mount_path: m1}}"
        );
        let config = read(&yaml, self.root.path()).unwrap();
        let drives = Drives::bring_up(&config, Box::new(self.clone()), &[]);
        (config, drives)
    }

    /// Expects that the first drive, and only that, fails with `cause`.
    #[track_caller]
    fn first_fails(&self, keys: &str, cause: &str) {
        let (_, drives) = self.bring_up(keys);
        let fault = drives.view(0, 0).unwrap_err();
        assert!(fault.contains(cause), "{fault}");
        assert!(drives.view(1, 0).is_ok());
    }
}

#[test]
fn drives_are_found_by_address_and_not_by_name() {
    let fake = FakeSystem::new();
    let (_, drives) = fake.bring_up("");
    let nodes = [0, 1].map(|id| drives.namespace(id).unwrap());
    assert_eq!(
        nodes.map(|found| [&found.controller, &found.block].map(|n| n.path.to_str().unwrap())),
        [["/dev/nvme5", "/dev/nvme2n7"], ["/dev/nvme0", "/dev/nvme3n1"]]
    );
    let found = nodes[0];
    assert_eq!((found.bar0_bytes, found.transfer_bytes_max), (16384, 512 << 10));
    assert_eq!((found.block_bytes, found.queue_depth, found.kernel_queues), (4096, 1024, 8));
    let mounts = [(fake.path("m0"), makedev(259, 1)), (fake.path("m1"), makedev(259, 4))];
    assert_eq!(*fake.mounts.lock(), mounts.into());
    assert_eq!(drives.view(0, -1).unwrap(), fake.path("host/nvme5"));
    assert_eq!(fs::read_link(fake.path("host/nvme5")).unwrap(), fake.path("m0/ACCEL-1"));
}

#[test]
fn a_drive_that_fails_says_why_and_stops_no_other() {
    FakeSystem::new().first_fails("namespace_id: 3", "has no namespace 3");
    FakeSystem::new().first_fails("auto_mount: false", "/dev/nvme2n7 is not mounted");
    let mut fake = FakeSystem::new();
    fake.nodes.insert("/dev/nvme2n7".into(), (FileType::BlockDevice, makedev(8, 0)));
    fake.first_fails("", "/dev/nvme2n7: it is not device 259:1");
    fake.write(FIRST, &[("nvme/nvme5/state", "resetting")]);
    fake.first_fails("", "is resetting");
    fs::remove_dir_all(fake.path(FIRST).join("nvme")).unwrap();
    symlink("../drivers/vfio-pci", fake.path(FIRST).join("driver")).unwrap();
    fake.first_fails("", "its driver is vfio-pci");
    fs::remove_dir_all(fake.path(FIRST)).unwrap();
    fake.first_fails("", "no PCI device is at 0000:01:00.0");
}

#[test]
fn mixed_block_sizes_stop_every_drive() {
    let fake = FakeSystem::new();
    fake.write(FIRST_DISK, &[("queue/logical_block_size", "512")]);
    let (_, drives) = fake.bring_up("");
    for id in [0, 1] {
        assert!(drives.view(id, 0).unwrap_err().contains("{512, 4096}"));
    }
    assert!(fake.mounts.lock().is_empty());
}

#[test]
fn an_existing_mount_must_be_the_drive_and_is_left_mounted() {
    let fake = FakeSystem::new();
    fs::create_dir(fake.path("m0")).unwrap();
    fake.mounts.lock().insert(fake.path("m0"), makedev(259, 9));
    fake.first_fails("", "has device 259:9 mounted, not /dev/nvme2n7");
    assert!(!fake.path("m0/ACCEL0").exists());

    fake.write(FIRST_DISK, &[("nvme2n7p1/partition", "1"), ("nvme2n7p1/dev", "259:9")]);
    fake.mounts.lock().remove(&fake.path("m1"));
    let (config, drives) = fake.bring_up("");
    assert!(drives.view(0, 0).is_ok());
    drives.take_down(&config, &|_, _| false, &mut || false);
    assert_eq!(Vec::from_iter(fake.mounts.lock().keys()), [&fake.path("m0")]);
}

#[test]
fn a_wrong_link_is_replaced_and_any_other_file_is_left() {
    let fake = FakeSystem::new();
    fake.write("v0", &[("nvme5", "mine")]);
    symlink("/elsewhere", fake.path("v0/nvme0")).unwrap();
    let (config, drives) = fake.bring_up("");
    assert!(drives.view(0, 0).unwrap_err().contains("nvme5 is in the way"));
    assert!(drives.view(0, -1).is_ok());
    assert_eq!(fs::read_link(fake.path("v0/nvme0")).unwrap(), fake.path("m1/ACCEL0"));

    fake.write("m1/ACCEL0", &[("object", "data")]);
    drives.take_down(&config, &|device, accel_id| (device, accel_id) == (0, -1), &mut || false);
    let names = ["v0/nvme5", "m1/ACCEL0/object", "m0/ACCEL-1", "m1/ACCEL-1", "v0/nvme0"];
    let remain = names.map(|name| fake.path(name).symlink_metadata().is_ok());
    assert_eq!(remain, [true, true, true, false, false]);
}
