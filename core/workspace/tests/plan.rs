use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use cloche_workspace::{Change, OwnFiles, Request, plan};
use tempfile::TempDir;

fn tree(files: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    files.split_whitespace().for_each(|file| write(&root.path().join(file), ""));
    root
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn request(host: &Path, writable: &[&str]) -> Request {
    Request { host: host.into(), guest: None, writable: writable.iter().map(Into::into).collect() }
}

fn protected(root: &TempDir, writable: &[&str]) -> String {
    let folder = plan(&[request(root.path(), writable)], &OwnFiles::default()).unwrap().folders.remove(0);
    folder.protected.join(" ".as_ref()).into_string().unwrap()
}

#[test]
fn protected_paths_are_found_at_any_depth_and_in_any_case() {
    let root = tree(
        "a/b/.ENVRC .vscode/x/.envrc config hooks/x sub/.git .git/HEAD .git/config .git/hooks/x .git/refs/heads/config \
         .git/logs/HEAD .git/logs/hooks .git/modules/logs/HEAD .git/modules/logs/config .git/worktrees/w/HEAD \
         .git/worktrees/w/commondir",
    );
    let in_git = ".git/config .git/hooks .git/modules/logs/config .git/worktrees/w/commondir";
    assert_eq!(protected(&root, &["."]), format!("{in_git} .vscode a/b/.ENVRC sub/.git"));
    assert_eq!(protected(&root, &[".git", "hooks"]), in_git);
    assert_eq!(protected(&root, &["a", ".vscode", "a/b/.ENVRC"]), ".vscode/x/.envrc");
    assert_eq!(protected(&root, &[]), "");
}

#[test]
fn what_a_link_or_a_setting_leads_to_is_protected_too() {
    let root = tree("scripts/hook githooks/x other .git/HEAD .git/hooks/sample");
    write(&root.path().join(".git/config"), "[core]\n\thooksPath = githooks\n");
    symlink("../../scripts/hook", root.path().join(".git/hooks/pre-commit")).unwrap();
    symlink("/etc", root.path().join(".idea")).unwrap();
    symlink(".", root.path().join(".claude")).unwrap();
    assert_eq!(protected(&root, &["."]), ".claude .git/config .git/hooks .idea githooks scripts/hook");
}

#[test]
fn git_is_followed_to_all_that_it_would_run() {
    let root = tree(
        "main/.git/HEAD main/.git/hooks/HEAD main/shared.cfg tree/own/x r.git/HEAD r.git/objects/x r.git/refs/x r.git/hooks/x",
    );
    write(
        &root.path().join("main/.git/config"),
        "[include]\n path = ../shared.cfg\n path = config\n path = ../shared.cfg",
    );
    write(&root.path().join("main/shared.cfg"), "[core]\n hookspath = \"own\" # a comment\n");
    write(&root.path().join("main/.git/worktrees/w/commondir"), "../..");
    write(&root.path().join("tree/.git"), "gitdir: ../main/.git/worktrees/w");
    assert_eq!(
        protected(&root, &["."]),
        "main/.git/config main/.git/hooks main/shared.cfg r.git/hooks tree/.git tree/own"
    );
}

#[test]
fn hooks_are_found_however_they_are_written_and_from_whichever_part_is_given() {
    let root = tree(".git/HEAD app/a#1/x app/other r.git/HEAD r.git/objects/x r.git/refs/x r.git/own/x");
    write(&root.path().join(".git/config"), "[core] hooksPath = app/\\\n\"a#1\" ; app/other\n");
    write(&root.path().join("r.git/config"), "[core]\nhooksPath = own\n");
    assert_eq!(protected(&root, &["."]), ".git/config app/a#1 r.git/config r.git/own");
    assert_eq!(protected(&root, &["app"]), "app/a#1");
    let alone = plan(&[request(&root.path().join("app"), &["."])], &OwnFiles::default()).unwrap();
    assert_eq!(alone.folders[0].protected, ["a#1"]);
}

#[test]
fn a_submodule_is_protected_whatever_it_is_called() {
    for name in ["modules", "deps/modules", "worktrees", "deps/logs", "objects", "lfs/x", "deps/logs/x"] {
        let parts = ["HEAD", "config", "hooks/x", "objects/x", "refs/x"]
            .map(|it| format!(".git/modules/{name}/{it}"));
        let planted = ["HEAD", "objects/x", "refs/x", "deps/HEAD"].map(|it| format!(".git/modules/{it}"));
        let root = tree(&format!(".git/HEAD {} {}", planted.join(" "), parts.join(" ")));
        assert_eq!(protected(&root, &["."]), format!(".git/modules/{name}/config .git/modules/{name}/hooks"));
    }
}

#[test]
fn a_policy_file_that_is_a_link_cannot_be_replaced() {
    let root = tree("real.yaml");
    symlink("real.yaml", root.path().join("p.yaml")).unwrap();
    let own = OwnFiles { policy: Some(root.path().join("p.yaml")), ..OwnFiles::default() };
    assert_eq!(
        plan(&[request(root.path(), &["."])], &own).unwrap().folders[0].protected,
        ["p.yaml", "real.yaml"]
    );
}

#[test]
fn new_and_changed_protected_paths_are_reported() {
    let root = tree(".vscode/tasks.json .idea/x policy.yaml");
    let own = OwnFiles { policy: Some(root.path().join("policy.yaml")), ..OwnFiles::default() };
    let baseline = plan(&[request(root.path(), &["."])], &own).unwrap().baseline;
    write(&root.path().join("ordinary"), "x");
    assert_eq!(baseline.changes(), []);
    for file in [".vscode/tasks.json", "\x1b[2J/.envrc", "policy.yaml"] {
        write(&root.path().join(file), "x");
    }
    let changes = baseline.changes();
    assert_eq!(
        changes.iter().map(|change| change.change).collect::<Vec<_>>(),
        [Change::New, Change::Changed, Change::Changed]
    );
    assert!(changes[0].to_string().contains(r"\u{1b}[2J/.envrc` is new"));
}

#[test]
fn an_outside_repository_is_mounted_only_if_it_points_back() {
    let root = tree("main/.git/HEAD main/.git/objects/x");
    let (own, pointer) = (root.path().join("main/.git/worktrees/w"), root.path().join("w/.git"));
    write(&pointer, &format!("gitdir: {}\n", own.display()));
    let hosts = || plan(&[request(&root.path().join("w"), &["."])], &OwnFiles::default()).unwrap().folders;
    write(&own.join("gitdir"), "/elsewhere/.git\n");
    assert_eq!(hosts().len(), 1);
    write(&own.join("gitdir"), pointer.to_str().unwrap());
    assert!(hosts()[0].host.ends_with("main/.git") && hosts()[0].writable.is_empty());
}

#[test]
fn what_cannot_be_given_safely_is_refused() {
    let root = tree("in/file out/file");
    let (inside, outside) = (root.path().join("in"), root.path().join("out"));
    symlink(&outside, inside.join("link")).unwrap();
    symlink("file", inside.join("alias")).unwrap();
    let at = |guest: &str| Request { guest: Some(guest.into()), ..request(&outside, &[]) };
    let in_inside = |name: &str| vec![request(&inside, &["."]), at(inside.join(name).to_str().unwrap())];
    let own = OwnFiles { hidden: vec![root.path().join("not/yet")], ..OwnFiles::default() };
    for (requests, why) in [
        (vec![request(root.path(), &[])], "would expose"),
        (vec![request(Path::new("/"), &[])], "whole machine"),
        (vec![request(Path::new("/proc/self"), &[])], "whole machine"),
        (vec![request(&inside, &["link"])], "leads out"),
        (vec![request(&inside, &["../out"])], "leads out"),
        (vec![request(&inside, &["missing"])], "cannot be used"),
        (vec![request(&inside, &["alias"])], "through a link"),
        (vec![request(&inside, &["."]), request(&inside.join("link"), &[])], "a guest could have made"),
        (vec![at("relative")], "absolute"),
        (vec![at("/a/../proc")], "absolute"),
        (vec![at("/proc/x")], "its own"),
        (in_inside(""), "two folders"),
        (in_inside("missing"), "is missing"),
        (in_inside("link"), "a link"),
    ] {
        let error = plan(&requests, &own).err().unwrap_or_else(|| panic!("{requests:?}"));
        assert!(error.to_string().contains(why), "{error}");
    }
    assert!(plan(&[request(&inside, &["file"]), at("/mnt/out")], &own).is_ok());
    let on_host_image =
        |guest| cloche_workspace::check_fits_host_image(&plan(&[at(guest)], &own).unwrap().folders[0]);
    assert!(on_host_image("/usr/share").is_ok());
    assert!(on_host_image("/usr/no-such-place").unwrap_err().to_string().contains("the image has no"));
    let logging = |log: &str| {
        plan(&[request(&inside, &["."])], &OwnFiles { log: Some(inside.join(log)), ..OwnFiles::default() })
    };
    assert!(logging("log").is_ok() && logging("link/log").is_err());
}
