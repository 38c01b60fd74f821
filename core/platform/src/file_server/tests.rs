use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::PathBuf;

use super::*;

const WRITE: u32 = 1;

/// Folder 0 is `work`, which is writable, 1 is its `src` again but read-only, and 2 is the file `one`.
struct Host {
    server: FileServer,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Host {
    fn new() -> Self {
        let _folder = tempfile::tempdir().unwrap();
        let path = _folder.path().canonicalize().unwrap();
        for file in
            ["work/src/a", "work/.git/hooks/run", "work/.git/index", "work/deep/.envrc", "one", "secret"]
        {
            fs::create_dir_all(path.join(file).parent().unwrap()).unwrap();
            fs::write(path.join(file), file).unwrap();
        }
        let folder = |name| Folder { host: path.join(name).to_str().unwrap().into(), ..Folder::default() };
        let (writable, protected) = (vec!["".into()], vec![".git/hooks".into(), "deep/.envrc".into()]);
        let folders = [Folder { writable, protected, ..folder("work") }, folder("work/src"), folder("one")];
        Self { server: FileServer::new(&folders, (1000, 100)), path, _folder }
    }

    fn node(&mut self, path: &str) -> u64 {
        path.split('/')
            .fold(ROOT, |parent, name| self.server.look_up(parent, &CString::new(name).unwrap()).unwrap().0)
    }

    fn read(&mut self, node: u64) -> Result<String> {
        let handle = self.server.open(node, 0)?;
        let text = io::read_to_string(self.server.file(handle)?).unwrap();
        self.server.close(handle);
        Ok(text)
    }

    fn names(&mut self, node: u64) -> Vec<String> {
        let handle = self.server.open_listing().unwrap();
        let listed = self.server.list(node, handle, 0).unwrap().iter();
        let mut names: Vec<_> = listed.map(|it| String::from_utf8_lossy(&it.name).into_owned()).collect();
        names.sort();
        self.server.close(handle);
        names
    }
}

#[test]
fn what_the_guest_writes_is_on_the_host_with_its_mode() {
    let mut host = Host::new();
    let (work, one) = (host.node("0"), host.node("2"));
    assert_eq!(host.names(ROOT), ["0", "1", "2"]);
    assert_eq!(host.read(one).unwrap(), "one");

    let (bin, _) = host.server.make(work, c"bin", 0o040_775).unwrap();
    let ((tool, status), handle) = host.server.create(bin, c"tool", 0o104_444, WRITE).unwrap();
    assert_eq!((status.st_uid, status.st_gid, status.st_mode), (1000, 100, 0o100_444));
    host.server.file(handle).unwrap().write_all_at(b"echo hello", 0).unwrap();
    let change =
        Change { mode: Some(0o6755), size: Some(4), modified: Some(Time::At(7, 0)), ..Change::default() };
    host.server.change(tool, Some(handle), &change).unwrap();
    host.server.close(handle);
    host.server.rename((work, c"bin"), (work, c"tools"), 0).unwrap();

    let [folder, file] =
        ["work/tools", "work/tools/tool"].map(|path| host.path.join(path).metadata().unwrap());
    assert_eq!((folder.mode(), file.mode(), file.mtime()), (0o040_775, 0o100_755, 7));
    assert_eq!(host.read(tool).unwrap(), "echo");
    assert_eq!(host.names(bin), [".", "..", "tool"]);
    let give_to = |uid| Change { uid: Some(uid), ..Change::default() };
    assert_eq!(
        [1000, 0].map(|uid| host.server.change(tool, None, &give_to(uid)).err()),
        [None, Some(Errno::PERM)]
    );
}

#[test]
fn each_kind_of_change_is_refused_where_it_is_not_allowed() {
    type Attempt = fn(&mut FileServer, [u64; 3], &CStr) -> Result<()>;
    let attempts: [Attempt; 11] = [
        |server, [_, _, file], _| server.open(file, WRITE).map(drop),
        |server, [_, _, file], _| server.open(file, TRUNCATE).map(drop),
        |server, [_, _, file], _| {
            server.change(file, None, &Change { mode: Some(0), ..Change::default() }).map(drop)
        },
        |server, [_, folder, _], _| server.create(folder, c"new", 0o644, WRITE).map(drop),
        |server, [_, folder, _], _| server.make(folder, c"new", 0o040_755).map(drop),
        |server, [_, folder, _], _| server.make(folder, c"new", 0o010_644).map(drop),
        |server, [_, folder, _], _| server.make_link(folder, c"new", c"a").map(drop),
        |server, [_, folder, _], name| server.remove(folder, name, false),
        |server, [work, _, file], _| server.add_name(file, work, c"new").map(drop),
        |server, [work, folder, _], name| server.rename((folder, name), (work, c"new"), 0),
        |server, [work, folder, _], name| {
            server
                .make(work, c"new", 0o100_644)
                .and_then(|_| server.rename((work, c"new"), (folder, name), 0))
        },
    ];
    for (index, attempt) in attempts.into_iter().enumerate() {
        for (folder, name, is_allowed) in
            [("0/src", "a", true), ("1", "a", false), ("0/.git/hooks", "run", false)]
        {
            let mut host = Host::new();
            let nodes = ["0", folder, &format!("{folder}/{name}")].map(|path| host.node(path));
            let result = attempt(&mut host.server, nodes, &CString::new(name).unwrap());
            let is_refused = matches!(result, Err(Errno::ROFS | Errno::XDEV));
            assert!(if is_allowed { result.is_ok() } else { is_refused }, "{index} in {folder}: {result:?}");
        }
    }
}

#[test]
fn a_protected_path_stays_in_its_place_in_any_letter_case() {
    let mut host = Host::new();
    let (work, deep) = (host.node("0"), host.node("0/deep"));
    let moved =
        [c".git", c"deep", c"DEEP", c"src"].map(|name| host.server.rename((work, name), (work, c"new"), 0));
    assert_eq!(moved, [Err(Errno::BUSY), Err(Errno::BUSY), Err(Errno::BUSY), Ok(())]);
    assert_eq!(host.server.create(deep, c".ENVRC", 0o644, WRITE).err(), Some(Errno::ROFS));
    assert_eq!(host.server.make(ROOT, c"3", 0o040_755).err(), Some(Errno::ROFS));
}

#[test]
fn no_name_or_link_leads_out() {
    let mut host = Host::new();
    let (work, src, a) = (host.node("0"), host.node("0/src"), host.node("0/src/a"));
    for name in [c"..", c".", c"", c"../secret", c"src/a"] {
        assert_eq!(host.server.look_up(work, name).err(), Some(Errno::INVAL));
    }
    assert_eq!(
        [c"3", c"00", c"+0"].map(|name| host.server.look_up(ROOT, name).err()),
        [Some(Errno::NOENT); 3]
    );

    let (up, _) = host.server.make_link(work, c"up", c"..").unwrap();
    let (link, _) = host.server.make_link(work, c"link", c"../secret").unwrap();
    assert_eq!(host.server.read_link(link).unwrap(), b"../secret");
    assert_eq!(
        (host.server.look_up(up, c"secret").err(), host.read(link)),
        (Some(Errno::STALE), Err(Errno::PERM))
    );
    let mode = host.path.join("secret").metadata().unwrap().mode();
    let _ = host.server.change(link, None, &Change { mode: Some(0o777), ..Change::default() });
    assert_eq!(host.path.join("secret").metadata().unwrap().mode(), mode);

    // The very same folder, but now outside, and behind a link.
    assert_eq!(host.read(a).unwrap(), "work/src/a");
    fs::rename(host.path.join("work/src"), host.path.join("away")).unwrap();
    symlink("../away", host.path.join("work/src")).unwrap();
    assert_eq!((host.read(a), host.server.look_up(src, c"a").err()), (Err(Errno::STALE), Some(Errno::STALE)));
}

#[test]
fn a_file_without_a_name_lasts_while_it_is_open_and_a_replaced_one_is_stale() {
    let mut host = Host::new();
    let (src, a, index) = (host.node("0/src"), host.node("0/src/a"), host.node("0/.git/index"));
    let handle = host.server.open(a, WRITE).unwrap();
    host.server.remove(src, c"a", false).unwrap();
    let status = host
        .server
        .change(a, Some(handle), &Change { size: Some(3), mode: Some(0o600), ..Change::default() })
        .unwrap();
    assert_eq!((status.st_size, status.st_nlink, status.st_mode), (3, 0, 0o100_600));
    host.server.close(handle);
    assert_eq!(host.server.status(a).err(), Some(Errno::STALE));

    fs::rename(host.path.join("secret"), host.path.join("work/.git/index")).unwrap();
    assert_eq!(guest_error(host.read(index).unwrap_err()).raw_os_error(), Some(116));
    let fresh = host.node("0/.git/index");
    assert_eq!(host.read(fresh).unwrap(), "secret");
    host.server.forget(fresh, 1);
    assert_eq!(host.read(fresh), Err(Errno::STALE));
}

#[test]
fn handles_are_bounded() {
    let mut host = Host::new();
    let handles: Vec<_> =
        std::iter::from_fn(|| host.server.open_listing().ok()).take(HANDLE_LIMIT + 1).collect();
    assert_eq!(handles.len(), HANDLE_LIMIT);
    host.server.close(handles[0]);
    assert!(host.server.open_listing().is_ok());
}

#[test]
fn paths_are_bounded_in_depth() {
    let mut host = Host::new();
    let mut folder = host.node("0");
    let made =
        (0..1000).map_while(|_| host.server.make(folder, c"d", 0o040_775).map(|made| folder = made.0).ok());
    assert_eq!(made.count(), 513);
}
