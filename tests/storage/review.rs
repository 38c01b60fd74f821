use cloche_tests::Site;
use cloche_tests::daemons::as_user;

/// Gives the guest's git an author.
const RUN: &str = "cloche run -e GIT_AUTHOR_NAME=g -e GIT_COMMITTER_NAME=g -e EMAIL=g@test";
const REFS: &str = "for-each-ref --format='%(refname) %(subject)'";

/// Runs a script in the site's `work`, and gives all that it printed, with ids as `ID`.
pub fn in_work(site: &Site, script: &str) -> String {
    let who = "GIT_AUTHOR_NAME=t GIT_AUTHOR_EMAIL=t@test GIT_COMMITTER_NAME=t GIT_COMMITTER_EMAIL=t@test";
    let said = as_user(
        site,
        &[],
        &format!("exec 2>&1; export {who} GIT_CONFIG_GLOBAL=/dev/null; cd work; {script}"),
    )
    .0;
    let said = said.replace(site.path("").to_str().unwrap(), "/");
    let ids = said.split(|c: char| !c.is_ascii_hexdigit()).filter(|word| word.len() == 12);
    ids.fold(said.clone(), |said, id| said.replace(id, "ID"))
}

#[test]
fn diff_shows_what_apply_does() {
    let site = Site::new("unused.test");
    for (name, text) in [
        ("a.txt", "one\ntwo\n"),
        ("gone", "bye\n"),
        ("src/lib", "old\n"),
        ("docs/page", ""),
        (".gitignore", "node_modules/\n"),
    ] {
        site.write(&format!("work/{name}"), text);
    }
    site.write(
        "work/p.yaml",
        "workspace: { path: ., write: [a.txt, gone, src, bin/data, node_modules, p.yaml.d, .vscode] }",
    );
    site.write("guest.sh", r#"printf 'one\n\033[2J\ttwo\r\nend' >a.txt; rm gone; echo new >src/lib; printf 'x\n' >"src/$(printf 'a\033]0;b\n+c')"
        mkdir -p bin node_modules/x .vscode src/.Claude; head -c 99 /dev/zero >bin/data; echo >docs/page; echo '{}' >.vscode/tasks.json
        touch node_modules/x/1 node_modules/x/2 src/.Claude/x; ln -s /usr/bin/node node_modules/node; echo '#' >>p.yaml; chmod +x src/lib"#);
    let script = "cloche run -f p.yaml -v ../guest.sh:/guest.sh -- sh /guest.sh; cloche diff; cloche diff --color always gone | cat -v
        echo mine >src/lib; (cd src; cloche apply ../gone); cloche apply; echo status $?; cat src/lib; ls -A . bin
        echo old >src/lib; cloche apply >/dev/null 2>&1; echo status $?; cloche apply node_modules; ls node_modules/x; cloche apply nothing
        cloche changes ls | cut -c15-21; cloche prune 2>/dev/null; cloche diff 2>&1 | head -n 1 | cut -c1-33";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn commits_arrive_under_their_own_refs_and_the_copy_has_no_credentials() {
    let site = Site::new("unused.test");
    site.write("work/file", "first\n");
    site.write("guest.sh", "! grep -r hunter2 .git && git status --short && git remote get-url origin
        git config user.name guest; git config user.email g@test; git config core.fsmonitor 'touch ran'; echo 'touch ran' >.git/hooks/reference-transaction
        git -c core.fsmonitor= checkout -qb fix 2>/dev/null; echo second >file; git -c core.fsmonitor= commit -qam fixed 2>/dev/null");
    let script = "git init -qb main && git add . && git commit -qm first && git remote add origin https://me:hunter2@git.test/r
        git config http.https://git.test/.extraheader 'AUTHORIZATION: basic hunter2'; cp .git/config ../config
        cloche run -w . -v ../guest.sh:/guest.sh -- sh /guest.sh; git for-each-ref --format='%(refname)'; cloche apply
        git for-each-ref --format='%(refname) %(subject)'; git fsck --strict; cmp .git/config ../config; git status --short; cloche run -w . -- git status --short";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn an_apply_that_is_killed_can_be_run_again_or_undone() {
    let site = Site::new("unused.test");
    (0..3000).for_each(|number| drop(site.write(&format!("work/{number:04}"), "old")));
    let cut = "cloche apply & until grep -q new 0000; do :; done; kill -9 $!; wait $! 2>/dev/null; cat * | tr -d newold | wc -c";
    let script = format!(
        "cloche run -w . -- sh -c 'for file in *; do printf new >$file; done' 2>/dev/null
         {cut}; cloche apply --undo 2>/dev/null; grep -l old * | wc -l; {cut}; cloche apply 2>/dev/null; grep -l new * | wc -l; ls -A | wc -l"
    );
    assert_eq!(
        in_work(&site, &script).lines().filter(|line| !line.starts_with("cloche:")).collect::<Vec<_>>(),
        ["0", "3000", "0", "3000", "3000"]
    );
}

#[test]
fn apply_follows_no_link_that_has_appeared_and_each_run_sees_the_folder_as_it_is() {
    let site = Site::new("unused.test");
    site.write("work/sub/file", "old\n");
    site.write("outside/file", "old\n");
    let script = "cloche run -w . -- sh -c 'echo new >sub/file; echo new >sub/more' 2>/dev/null; mv sub was; ln -s ../outside sub
        cloche apply; cat ../outside/*; cloche run -w . cat was/file; echo odd >was/file; cloche run -w . cat was/file; ls ../data/copies | wc -l";
    let refused = |name| format!("cloche: refused `sub/{name}`: it has changed on this machine since\n");
    assert_eq!(
        in_work(&site, script),
        format!("{}{}cloche: applied 0 changes of ID\nold\nold\nodd\n1\n", refused("file"), refused("more"))
    );
}

#[test]
fn what_would_surprise_the_host_is_left_out_and_costs_nothing_else() {
    let site = Site::new("unused.test");
    site.write("work/fixture/HEAD", "ref: refs/heads/main\n");
    site.write("guest.sh", r#"mkdir -p d docs/config; echo 'ref: refs/heads/x' >d/HEAD; echo prose >docs/HEAD; touch docs/config/page fixture/config .cloche-apply
        ln -s docs l; ln -s l/HEAD x; printf 'echo hi\n\0\0\0' >run.sh
        python3 -c 'import os
for _ in range(25): os.mkdir("n" * 200); os.chdir("n" * 200)'"#);
    let script = "ln -s .. out; cloche run -w . -v ../guest.sh:/guest.sh -- sh /guest.sh; cloche apply --undo; cloche diff run.sh
        cloche apply 2>&1 | tr -s n | sed 's,n/[n/]*,…,'; find docs -type f | sort";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn a_stash_comes_back_and_commits_that_git_has_not_taken_outlast_a_prune() {
    let site = Site::new("unused.test");
    site.write("work/file", "first\n");
    let git = "git -c user.name=g -c user.email=g@test";
    let script = format!(
        "git init -qb main && git add . && git commit -qm first
         cloche run -w . -- sh -c 'echo wip >file; {git} stash -q'; mv .git ../away; cloche apply 2>&1 | cut -c1-57
         cloche prune 2>/dev/null; mv ../away .git; cloche apply; git show $(git for-each-ref --format='%(refname)' refs/cloche):file"
    );
    insta::assert_snapshot!(in_work(&site, &script));
}

#[test]
fn no_way_round_gives_the_guest_a_credential_or_a_hidden_file() {
    let site = Site::new("unused.test");
    site.write("work/main/real/key", "hunter2\n");
    site.write("work/main/p.yaml", "workspace: { path: ., hide: [cfg/key] }");
    let script = "cd main; ln -s real cfg; cloche run -f p.yaml true 2>&1 | grep -o '`cfg` is a link'
        git init -qb main; GIT_REFLOG_ACTION='pull https://u:hunter2@a.test/x' git commit -qm first --allow-empty
        git config http.extraheader hunter2; cp .git/config .git/config.bak; grep -rl hunter2 .git | sort
        cloche run -w . -- grep -r hunter2 .git; echo status $?";
    let on_host = ".git/config\n.git/config.bak\n.git/logs/HEAD\n.git/logs/refs/heads/main\n";
    assert_eq!(in_work(&site, script), format!("`cfg` is a link\n{on_host}status 1\n"));
}

#[test]
fn a_linked_worktree_gets_a_cleaned_repository_that_takes_commits() {
    let site = Site::new("unused.test");
    site.write("work/seed/file", "first\n");
    site.write(
        "guest.sh",
        "grep -rl hunter2 .git; test -e $(dirname $PWD)/bare || echo unseen; git status --short --branch
        git remote get-url origin; git commit -qam second; git fsck --strict; git log --format=%s",
    );
    let script = format!(
        "(cd seed; git init -qb main; git add .; git commit -qm first); git clone -q --bare seed bare; cd bare
         git worktree add -q ../tree; git worktree add -q ../other; echo hunter2 | tee cookies >worktrees/other/COMMIT_EDITMSG; cd ../tree
         git config remote.origin.url https://u:hunter2@git.test/r; git config credential.helper '!echo password=hunter2'
         git config extensions.worktreeConfig true; git config --unset core.bare; git config --worktree http.extraheader hunter2
         GIT_REFLOG_ACTION='pull https://u:hunter2@git.test/r' git commit -qm pulled --allow-empty; grep -rl hunter2 ../bare | sort
         echo second >file; git add file; {RUN} -w . -v ../../guest.sh:/guest.sh -- sh /guest.sh; cloche apply; git {REFS}; git fsck --strict"
    );
    insta::assert_snapshot!(in_work(&site, &script));
}

#[test]
fn commits_in_submodules_and_refs_on_old_commits_come_back_and_the_rest_is_named() {
    let site = Site::new("unused.test");
    site.write("work/lib/file", "first\n");
    let script = format!(
        "(cd lib; git init -qb main; git add .; git commit -qm first); git init -qb main top; cd top
         add() {{ git -c protocol.file.allow=always submodule -q \"$@\"; }}; add add ../lib sub; git commit -qm top; git tag -am old old
         git clone -q ../lib plain; {RUN} -w . -- sh -c 'git status --short; git branch mark; git tag light
             git -C sub commit -qm inner --allow-empty; git -C plain commit -qm nested --allow-empty; git init -q new'
         cloche diff | tail -n 4; cloche apply 2>&1 | grep -v 'left out'; for at in . sub plain; do git -C $at {REFS} refs/cloche; done
         git bundle verify -q ../../data/changes/*/commits 2>/dev/null && echo a sound bundle
         echo; git -C sub config http.extraheader hunter2
         {RUN} -w sub -- sh -c 'grep -r hunter2 .git; echo more >>file; git commit -qam alone'; cd sub; cloche apply; git show -s --format=%s $(git for-each-ref --format='%(refname)' 'refs/cloche/*/main') | sort
         echo; cd ..; git worktree add -q ../tree; cd ../tree; add update --init
         {RUN} -w . -- sh -c 'git -C sub commit -qm deep --allow-empty; git status --short'; cloche apply; git -C sub {REFS} refs/cloche"
    );
    insta::assert_snapshot!(in_work(&site, &script));
}

#[test]
fn links_from_different_runs_cannot_together_lead_out() {
    let site = Site::new("unused.test");
    site.write("work/sub/file", "inside\n");
    site.write("outside/file", "outside\n");
    let script = "run() { cloche run -w . -- sh -c \"$1\" 2>&1 | grep -o '[0-9a-f]\\{12\\}' | head -n 1; }
        ln -s ../outside out; ln -s ../nothing dangling
        echo in turn; cloche apply $(run 'ln -s b/out a; ln -s dangling c'); cloche apply $(run 'ln -s . b; ln -s sub free')
        echo side by side; first=$(run 'ln -s e/out d'); cloche apply $(run 'ln -s sub e'); cloche apply $first
        echo at the end of a chain; first=$(run 'ln -s sub h'); cloche apply $(run 'ln -s g/out f'); cloche apply $(run 'ln -s h g'); cloche apply $first
        cat */file";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn links_cannot_lead_out_by_way_of_an_inner_workspace_or_an_undo() {
    let site = Site::new("unused.test");
    site.write("work/sub/safe/file", "inside\n");
    site.write("outside/file", "outside\n");
    let script = "run() { cloche run -w $1 -- sh -c \"$2\" 2>&1 | grep -o '[0-9a-f]\\{12\\}' | head -n 1; }
        ln -s ../../outside sub/out; mkdir sub/by; ln -s .. sub/by/up
        echo inner workspace; cloche apply $(run . 'ln -s sub/b/out a; ln -s sub/c/up/out d')
        cloche apply $(run sub 'ln -s . b; ln -s by c; ln -s safe free'); cat a/file d/file sub/free/file 2>/dev/null
        echo undo; first=$(run . 'rm sub/out'); cloche apply $first; later=$(run . 'ln -s sub/out/file e'); cloche apply $later
        cloche apply --undo $first; echo status $?; cat e 2>/dev/null; cloche apply --undo $later; cloche apply --undo $first; cat sub/out/file";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn a_hidden_file_that_git_tracks_gets_a_notice() {
    let site = Site::new("unused.test");
    site.write("work/.env", "hunter2\n");
    site.write("work/p.yaml", "workspace: { path: ., hide: [.env] }");
    site.write("work/q.yaml", "workspace: { path: ., hide: [.env, .git] }");
    let script =
        "git init -q; cloche run -f p.yaml echo untracked; git add .env; cloche run -f p.yaml git show :.env
        cloche run -f q.yaml ls -A";
    let notice = "`.env` is hidden, but git tracks it, so the guest can read it in `.git`; hide `.git` too";
    assert_eq!(in_work(&site, script), format!("untracked\ncloche: {notice}\nhunter2\np.yaml\nq.yaml\n"));
}

#[test]
fn what_is_ignored_is_what_git_would_ignore() {
    let site = Site::new("unused.test");
    site.write("work/.gitignore", "build/\n*.log\n/scratch/\n");
    site.write("work/app/build/tracked", "old\n");
    site.write("work/scratch/file", "");
    let script = "git init -q; git add -f app; for at in app scratch; do cd $at
        cloche run -w . -- sh -c 'mkdir -p build; echo new | tee build/tracked build/output >a.log' 2>/dev/null; cloche apply; grep -rl new . | sort; cd ..; done";
    assert_eq!(
        in_work(&site, script),
        "cloche: applied 1 change of ID\ncloche: skipped 2 changes under .gitignore; name a path to apply it\n./build/tracked\n\
         cloche: applied 3 changes of ID\n./a.log\n./build/output\n./build/tracked\n"
    );
}

#[test]
fn a_file_stays_if_it_was_moved_to_a_path_that_is_not_applied() {
    let site = Site::new("unused.test");
    for name in ["renamed", "edited", "ignored", "within", "removed"] {
        site.write(&format!("work/src/{name}"), name);
    }
    site.write("work/.gitignore", "*.tmp");
    site.write("work/p.yaml", "workspace: { path: ., write: [src] }");
    let script = "cloche run -f p.yaml -- sh -c 'cd src; mv renamed ../other; mv edited ..; echo >>../edited; mv ignored x.tmp
        cp within ../copy; mv within moved; rm removed'; cloche apply; ls src";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn naming_every_path_applies_the_set_and_undo_restores_permissions() {
    let site = Site::new("unused.test");
    site.write("work/private/deep/key", "");
    let script = "chmod 700 private; chmod 750 private/deep; chmod 464 private/deep/key; state() { cloche changes ls | cut -c15-21; }
        cloche run -w . -- sh -c 'rm -rf private; touch new' 2>/dev/null; cloche apply private; state; cloche apply new; state; ls
        cloche apply --undo private/deep/key; state; stat -c %a private private/deep private/deep/key";
    assert_eq!(
        in_work(&site, script).lines().filter(|line| !line.starts_with("cloche:")).collect::<Vec<_>>(),
        ["pending", "applied", "new", "pending", "700", "750", "464"]
    );
}

#[test]
fn what_git_would_ignore_is_hidden_whatever_is_brought_back() {
    let site = Site::new("unused.test");
    [".env", "a.py", "src/key.pem", "src/b.py", "keys/c.py"]
        .iter()
        .for_each(|name| drop(site.write(&format!("work/{name}"), "")));
    site.write("p.yaml", r#"workspace: { path: work, hide: ["*", "!*/", "!*.py", "keys/"] }"#);
    let script = "cloche run -f ../p.yaml -- sh -c 'find . -type f | sort; mkdir keys; echo | tee keys/new.py src/new.py' 2>&-
        cloche apply 2>&-; find . -name new.py";
    assert_eq!(in_work(&site, script), "./a.py\n./src/b.py\n\n./src/new.py\n");
}

#[test]
fn a_path_that_is_hidden_from_one_root_is_not_shown_from_another() {
    let site = Site::new("unused.test");
    ["work/src/key.pem", "work/src/code", "other/src/key.pem"]
        .iter()
        .for_each(|name| drop(site.write(name, "")));
    site.write("path.yaml", "workspace: { path: work, hide: [src/key.pem] }");
    site.write("anywhere.yaml", "workspace: { path: work, hide: ['**/src/key.pem'] }");
    site.write("name.yaml", "workspace: { path: work, hide: [key.pem] }");
    let script =
        "for folder in . ../other src; do cloche run -f ../path.yaml -w $folder -- find . -type f; done
        cloche create --name dev -f ../path.yaml -w src; cloche run -f ../name.yaml -w src -- ls
        mkdir lib; cloche run -f ../anywhere.yaml -w lib -- echo ran; cloche run -f ../anywhere.yaml -w src -- ls";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn mistakes_about_a_workspace_have_a_remedy() {
    let site = Site::new("unused.test");
    site.write("work/file", "");
    let script = "cloche run -w file true; cloche run -w none true; cloche create --name dev -w .
        cloche diff dev && cloche apply dev; echo status $?; cloche cp file dev:/tmp; cloche cp file dev:/tmp/; cloche rm --force dev";
    insta::assert_snapshot!(in_work(&site, script));
}

#[test]
fn the_users_own_settings_are_not_written_through_a_link_into_the_workspace() {
    let site = Site::new("unused.test");
    site.write("work/cloche/policy.yaml", "network: { deny: [a.test] }\n");
    site.write("work/gitconfig", "[core]\nhooksPath = ~/linked/hooks\n");
    site.write("work/hooks/pre-commit", "");
    site.write("plant.sh", "mkdir -p cloche/agents; for file in $*; do echo planted >>$file; done");
    let script = "export HOME=${PWD%/*}/home; mkdir -p $HOME $XDG_CONFIG_HOME
        ln -s $PWD $HOME/linked; ln -s $PWD/gitconfig $HOME/.gitconfig
        plant() { folder=$1; shift; cloche run -w $folder -v ../plant.sh:/plant.sh -- sh /plant.sh $* 2>/dev/null; }
        plant .:rw gitconfig hooks/pre-commit live; ln -s $PWD/cloche $XDG_CONFIG_HOME/cloche
        plant . gitconfig hooks/* hooks/new cloche/policy.yaml cloche/agents/claude.yaml copied
        cloche apply 2>/dev/null; grep -rl planted . | sort";
    assert_eq!(in_work(&site, script), "./copied\n./live\n");
}

#[test]
fn no_log_of_gits_keeps_a_login() {
    let site = Site::new("unused.test");
    for name in ["FETCH_HEAD", "logs/HEAD", "logs/refs/heads/main"] {
        site.write(&format!("work/.git/{name}"), "of https://me:hunter2@git.test/r?k=hunter2\n");
    }
    let script = "git init -q; mkdir .git/logs/objects; cloche run -w . -- grep -rh git.test .git";
    assert_eq!(in_work(&site, script), "of https://git.test/r\n".repeat(3));
}
