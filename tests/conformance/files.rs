use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use cloche::{Change, Mount, Sandbox, SandboxBuilder, Workspace};
use cloche_tests::processes::Family;
use cloche_tests::{eventually, noise, outcome, program, read_until, run, scaled, sh};
use tempfile::TempDir;

use crate::boot;

const GIT: &str = "git -c user.name=t -c user.email=t@test";

/// A folder that a shell script has filled.
fn folder(script: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    on_host(folder.path(), script);
    folder
}

fn on_host(folder: &Path, script: &str) -> String {
    let (code, stdout, stderr) =
        outcome(Command::new("sh").args(["-ec", script]).current_dir(folder).output());
    assert_eq!(code, 0, "{stderr}");
    stdout
}

fn working_in(folder: impl AsRef<Path>) -> SandboxBuilder {
    Sandbox::builder().workspace(Workspace::read_write(folder.as_ref()))
}

/// Which of the paths the guest's root can write to, once it has tried to undo the mounts.
async fn writable(sandbox: &Sandbox, paths: &str) -> String {
    let script = format!(
        "for path in {paths}; do (umount $path; echo '#' >>$path) 2>/dev/null && printf '%s ' $path; done; true"
    );
    sh(sandbox, &script).await
}

#[tokio::test]
async fn changes_are_live_both_ways_and_belong_to_the_folders_owner() {
    let folder = folder("echo host >given; chmod 600 given; mkdir sub");
    fs::write(folder.path().join("noise"), noise(300_000)).unwrap();
    let mut sandbox = boot(working_in(&folder).user("1000")).await;
    let script = "set -e; pwd; cat given; stat -c %u given
        echo 'echo made' >sub/tool; chmod +x sub/tool; mv sub moved; ln -s moved/tool link; ln given hard; rm given
        chmod u+s moved/tool 2>/dev/null || echo no set-id
        echo short >twice; cat noise >twice; cp twice copy; truncate -s 1M sparse; touch -d 2001-02-03Z sparse";
    assert_eq!(sh(&sandbox, script).await, format!("{}\nhost\n1000\nno set-id\n", folder.path().display()));
    let checks =
        "./link; cat hard; stat -c %a moved/tool; cmp copy noise; stat -c '%s %Y' sparse; echo late >late";
    assert_eq!(on_host(folder.path(), checks), "made\nhost\n755\n1048576 981158400\n");
    assert_eq!(folder.path().join("copy").metadata().unwrap().uid(), folder.path().metadata().unwrap().uid());
    assert_eq!(sh(&sandbox, "cat late").await, "late\n");
    sandbox.close().await.unwrap();
    assert_eq!(sandbox.protected_changes(), []);
}

#[tokio::test]
async fn only_what_was_given_can_be_read_and_only_what_was_named_written() {
    let folder = folder(
        "mkdir -p work/src work/docs work/.vscode data out; echo private >beside; echo given >single
         touch work/top work/src/file work/src/fixed work/src/.envrc work/docs/file work/.vscode/file data/file
         ln -s ../beside work/relative; ln -s $PWD/beside work/absolute",
    );
    let at = |path: &str| folder.path().join(path);
    let builder = Sandbox::builder()
        .workspace(Workspace::read_write(at("work")).write(["src", ".vscode"]))
        .mount(Mount::same_path(at("work/src/fixed")))
        .mount(Mount::new(at("data"), "/data"))
        .mount(Mount::new(at("single"), "/etc/single"))
        .mount(Mount::new(at("out"), "/var/tmp").writable())
        .log(at("work/src/log"));
    let sandbox = boot(builder).await;
    assert_eq!(sh(&sandbox, "cat /etc/single relative absolute ../beside 2>/dev/null; ls /data; echo '#' | tee -a /etc/single >/dev/null; mount -o remount,rw /data || true").await, "given\nfile\n");
    let paths = "top new src/file src/new src/fixed src/.envrc src/log docs/file .vscode/file /data/file /var/tmp/new";
    assert_eq!(writable(&sandbox, paths).await, "src/file src/new .vscode/file /var/tmp/new ");
    assert_eq!(
        on_host(folder.path(), "grep -rl '#' . | sort | xargs"),
        "./out/new ./work/.vscode/file ./work/src/file ./work/src/new\n"
    );
}

#[tokio::test]
async fn protected_paths_hold_even_when_the_host_replaces_one_and_new_ones_are_reported() {
    let folder = folder("git init -q .; mkdir -p deep/er .claude; touch deep/er/.envrc .mcp.json file");
    let mut sandbox = boot(working_in(&folder)).await;
    let paths = "file .git/config .git/hooks/new deep/er/.envrc .mcp.json .claude/new .git/description";
    assert_eq!(writable(&sandbox, paths).await, "file .git/description ");
    let script = format!(
        "for path in .git .git/hooks .git/config .claude; do mv $path moved && echo moved $path; done 2>/dev/null
         rm -f .mcp.json 2>/dev/null; ln .git/config hard 2>/dev/null && echo linked
         git add file && {GIT} commit -qm inside && mkdir new && touch new/.bashrc && echo .. >.git/commondir"
    );
    assert_eq!(sh(&sandbox, &script).await, "");

    assert_eq!(
        on_host(
            folder.path(),
            "mv .git/commondir .git/unused; git log --format=%s; git config core.replaced yes; mv .git/unused .git/commondir"
        ),
        "inside\n"
    );
    let engine = Family::of(&sandbox).engine;
    eventually("protection again", || {
        engine.read("mounts").lines().any(|mount| mount.contains("/.git/config ") && mount.contains(" ro,"))
    });
    assert_eq!(writable(&sandbox, "file .git/config").await, "file ");
    sandbox.close().await.unwrap();
    let changes: Vec<_> = sandbox
        .protected_changes()
        .iter()
        .map(|one| (one.path.strip_prefix(&folder).unwrap().to_str().unwrap(), one.change))
        .collect();
    assert_eq!(
        changes,
        [(".git/commondir", Change::New), (".git/config", Change::Changed), ("new/.bashrc", Change::New)]
    );
    assert!(folder.path().join(".mcp.json").exists());
}

#[tokio::test]
async fn a_worktree_and_linked_hooks_work_and_stay_protected() {
    let folder = folder(&format!(
        "git init -q main; cd main; {GIT} commit -q --allow-empty -m first; git worktree add -q ../tree
         rm -r .git/hooks; mkdir scripts; touch private ../tree/new"
    ));
    symlink("../scripts", folder.path().join("main/.git/hooks")).unwrap();

    let sandbox = boot(working_in(folder.path().join("tree"))).await;
    assert_eq!(sh(&sandbox, "git status --short; ls -A ../main").await, "?? new\n.git\n");
    assert!(sandbox.info().notices[0].contains("main/.git`, read-only"));
    assert_eq!(writable(&sandbox, "new .git ../main/.git/config").await, "new ");

    let sandbox = boot(working_in(folder.path().join("main"))).await;
    assert_eq!(
        sh(&sandbox, "rm .git/hooks 2>/dev/null; git status --short; readlink .git/hooks").await,
        "?? private\n../scripts\n"
    );
    assert_eq!(
        writable(&sandbox, "private scripts/new .git/hooks/new .git/worktrees/tree/commondir").await,
        "private "
    );
}

#[test]
fn an_empty_folder_stays_empty_through_a_kill() {
    let folder = folder("true");
    let mut child = run(&["-w", ".:rw"], "echo ready; sleep 999").current_dir(&folder).spawn().unwrap();
    read_until(child.stdout.as_mut().unwrap(), "ready\n");
    let (family, entries) = (Family::below(&child), || folder.path().read_dir().unwrap().count());
    assert_eq!(entries(), 0);
    child.kill().unwrap();
    child.wait().unwrap();
    eventually("the end", || family.is_gone());
    assert_eq!(entries(), 0);
}

#[test]
fn sandboxes_share_a_folder_and_one_leaving_changes_nothing_for_the_others() {
    let folder = folder("touch .envrc");
    let script = "echo ready; read _; echo x >>.envrc || echo x >file-$ID";
    let start = |id| {
        run(&["-w", ".:rw", "-e", &format!("ID={id}")], script)
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut children: Vec<_> = (0..scaled(32)).map(start).collect();
    for child in &mut children {
        read_until(child.stdout.as_mut().unwrap(), "ready\n");
    }
    for child in children {
        let (code, _, stderr) = outcome(child.wait_with_output());
        assert!(
            code == 0 && stderr.contains("Read-only file system") && !stderr.contains("warning"),
            "{stderr}"
        );
    }
    assert_eq!(on_host(folder.path(), "cat .envrc; ls | wc -l"), format!("{}\n", scaled(32)));
}

#[test]
fn the_guest_opens_more_files_than_the_hosts_soft_limit() {
    let count = scaled(5000).max(1100);
    let folder = folder(&format!("seq {count} | xargs touch"));
    let script = "import os; print(len([os.open(name, 0) for name in os.listdir()]))";
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"ulimit -Sn 1024; exec "$0" run -w .:rw -- /usr/bin/python3 -c "$1""#])
        .arg(program("cloche"))
        .arg(script);
    let (_, stdout, stderr) = outcome(command.current_dir(&folder).output());
    assert_eq!(stdout, format!("{count}\n"), "{stderr}");
}

#[test]
fn a_toolchain_in_the_home_folder_needs_one_mount() {
    let home = folder(
        "for tool in .nvm/versions/node/v1/bin/from-nvm .rustup/toolchains/stable/bin/from-rustup .other/from-other; do
           mkdir -p ${tool%/*}; echo 'echo ${0##*/}' >$tool; chmod +x $tool
         done
         echo 'default_toolchain = \"stable\"' >.rustup/settings.toml",
    );
    let path = format!("{0}/.nvm/versions/node/v1/bin:{0}/.other:/usr/bin", home.path().display());
    let mut command = run(
        &["-v", "~/.nvm", "-v", "~/.rustup:/opt/rustup"],
        "from-nvm; from-rustup; echo $PATH | grep -c other",
    );
    let (_, stdout, stderr) = outcome(command.env("HOME", home.path()).env("PATH", path).output());
    assert_eq!(stdout, "from-nvm\nfrom-rustup\n0\n", "{stderr}");
}
