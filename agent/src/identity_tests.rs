use tempfile::TempDir;

use super::*;

/// A board whose root file system came from the same image as every other's.
struct Board(TempDir);

impl Board {
    fn new() -> Self {
        Self(TempDir::new().unwrap()).with("etc/machine-id", "5f1e0c1d\n")
    }

    fn with(self, path: &str, text: &str) -> Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self
    }

    fn with_port(self, name: &str, bus: &str, assign_type: u8, address: &str) -> Self {
        let board = self
            .with(&format!("sys/devices/{bus}/uevent"), "")
            .with(&format!("sys/class/net/{name}/addr_assign_type"), &format!("{assign_type}\n"))
            .with(&format!("sys/class/net/{name}/address"), &format!("{address}\n"));
        let sys = board.0.path().join("sys");
        std::os::unix::fs::symlink(sys.join("devices").join(bus), sys.join("class/net").join(name).join("device"))
            .unwrap();
        board
    }

    fn with_ethernet(self, address: &str) -> Self {
        self.with_port("eth0", "platform/ethernet", 0, address)
    }

    fn id(&self, card: &TempDir) -> String {
        Machine { root: self.0.path().into() }.identity(card.path()).id
    }

    fn boot(&self, card: &TempDir) -> String {
        let planned = self.id(card);
        Machine { root: self.0.path().into() }.keep(card.path()).unwrap();
        assert_eq!(self.id(card), planned);
        planned
    }
}

#[test]
fn clones_get_different_ids_whether_or_not_the_card_had_been_booted() {
    let by_serial = |serial| Board::new().with(SERIAL_NUMBERS[0], serial);
    let by_port = |address| {
        let board = Board::new().with(SERIAL_NUMBERS[0], "00000000\0").with_ethernet(address);
        board.with_port("wwan0", "pci0/usb1/1-1", 0, "0c:5b:8f:27:9a:64")
    };
    for [first, second] in [["a1\0", "a2\0"].map(by_serial), ["b8:27:eb:00:00:01", "b8:27:eb:00:00:02"].map(by_port)] {
        let card = TempDir::new().unwrap();
        assert_ne!(first.id(&card), second.id(&card));
        assert_ne!(first.boot(&card), second.boot(&card));
    }
}

#[test]
fn clones_with_nothing_to_tell_them_apart_get_different_ids_and_keep_them() {
    let booted = |boot_id| Board::new().with("etc/machine-id", "").with("proc/sys/kernel/random/boot_id", boot_id);
    let card = TempDir::new().unwrap();
    assert_ne!(booted("1").id(&card), booted("2").id(&card));
    assert_eq!(booted("1").boot(&card), booted("3").boot(&card));
}

#[test]
fn the_id_stays_when_ports_come_and_go() {
    let (card, wired) = (TempDir::new().unwrap(), || Board::new().with_ethernet("b8:27:eb:00:00:01"));
    let wireless = |board: Board| board.with_port("wlan0", "platform/mmc1", 0, "b8:27:eb:00:00:09");
    let random = |address| Board::new().with_port("eth1", "platform/second", 1, address);
    let id = random("02:00:00:00:00:01").boot(&card);
    let renamed = wired().with("etc/machine-id", "77aa\n");
    for board in [random("02:00:00:00:00:02"), wired(), wireless(wired()), wireless(Board::new()), renamed] {
        assert_eq!(board.boot(&card), id);
    }
}

#[test]
fn a_kept_line_opens_in_every_release() {
    let (card, board) = (TempDir::new().unwrap(), |serial| Board::new().with(SERIAL_NUMBERS[1], serial));
    fs::write(card.path().join(FILE_NAME), "gw-kept 78af5f94892f\n").unwrap();
    assert_eq!(board("abc\n").boot(&card), "gw-kept");
    assert_ne!(board("abd\n").boot(&card), "gw-kept");
}
