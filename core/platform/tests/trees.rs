//! Copies of what a guest wrote.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use cloche_platform::trees::{self, Packer};

fn packed(folder: &Path, name: &str) -> Vec<u8> {
    let mut packer = Packer(Vec::new());
    packer.add(&folder.join(name), name).unwrap();
    packer.finish().unwrap()
}

fn sample() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let upper = folder.path().join("disk/upper");
    fs::create_dir_all(upper.join("shut")).unwrap();
    let sparse = fs::File::create(upper.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 1 << 30).and_then(|()| sparse.set_len(2 << 30)).unwrap();
    fs::write(upper.join("shut/none"), "closed").unwrap();
    fs::hard_link(upper.join("sparse"), upper.join("twin")).unwrap();
    symlink("/etc/passwd", upper.join("link")).unwrap();
    fs::set_permissions(upper.join("shut/none"), fs::Permissions::from_mode(0o4000)).unwrap();
    folder
}

#[test]
fn a_copy_and_a_stream_keep_holes_links_and_modes_but_no_set_id_bit() {
    let (source, copied, streamed) = (sample(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    trees::copy(&source.path().join("disk"), &copied.path().join("disk")).unwrap();
    trees::unpack(&mut &packed(source.path(), "disk")[..], streamed.path(), 1 << 20).unwrap();
    for upper in [copied.path().join("disk/upper"), streamed.path().join("disk/upper")] {
        let (sparse, mut middle) = (upper.join("twin").metadata().unwrap(), [0; 6]);
        fs::File::open(upper.join("sparse")).unwrap().read_exact_at(&mut middle, 1 << 30).unwrap();
        assert_eq!((sparse.len(), sparse.nlink(), &middle), (2 << 30, 2, b"middle"));
        assert!(sparse.blocks() < 4096);
        assert_eq!(fs::read_link(upper.join("link")).unwrap(), Path::new("/etc/passwd"));
        let closed = upper.join("shut/none").metadata().unwrap();
        assert_eq!((closed.mode() & 0o7777, closed.len()), (0, 6));
    }
}

#[test]
fn a_stream_cannot_leave_its_folder_or_pass_its_limit() {
    let (source, outer) = (sample(), tempfile::tempdir().unwrap());
    let whole = packed(source.path(), "disk");
    let unpack = |stream: &[u8], limit| {
        trees::unpack(&mut &*stream, tempfile::tempdir_in(&outer).unwrap().path(), limit)
    };
    assert!(unpack(&whole, 1 << 20).is_ok() && unpack(&whole, 100).is_err());
    assert!(unpack(&packed(&source.path().join("disk/upper"), "link"), 1 << 20).is_err());
    for name in [b"../x", b"/tmp"] {
        let at = whole.windows(4).position(|window| window == b"disk").unwrap();
        assert!(unpack(&[&whole[..at], name, &whole[at + 4..]].concat(), 1 << 20).is_err());
    }
    assert_eq!(outer.path().read_dir().unwrap().count(), 0);
    assert!((0..whole.len()).step_by(37).all(|length| unpack(&whole[..length], 1 << 20).is_err()));
}

#[test]
fn a_streams_depth_and_heads_are_bounded() {
    let source = tempfile::tempdir().unwrap();
    let unpack = |stream: &[u8]| trees::unpack(&mut &*stream, tempfile::tempdir().unwrap().path(), 0);
    fs::create_dir(source.path().join("d")).unwrap();
    let stream = packed(source.path(), "d");
    let frame =
        |at: usize| &stream[at..][..4 + u32::from_be_bytes(stream[at..][..4].try_into().unwrap()) as usize];
    let enter = frame(0);
    let leave = frame(enter.len());
    let end = frame(enter.len() + leave.len());
    let nested = |depth| [&enter.repeat(depth), &leave.repeat(depth), end].concat();
    unpack(&nested(256)).unwrap();
    for depth in [257, 100_000] {
        assert!(unpack(&nested(depth)).unwrap_err().to_string().contains("more than 256 folders deep"));
    }
    let is_awaited =
        |length: u32| unpack(&length.to_be_bytes()).unwrap_err().kind() == ErrorKind::UnexpectedEof;
    assert_eq!([1 << 20, (1 << 20) + 1, u32::MAX].map(is_awaited), [true, false, false]);
}
