//! `cloche setup`, on an executable that came alone. `tests/installs` has it really build.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use cloche_tests::{outcome, program};

struct Install(tempfile::TempDir);

impl Install {
    /// With `good.tar.gz`, packed from the folder `parts`.
    fn new() -> Self {
        let install = Self(tempfile::tempdir().unwrap());
        install
            .sh(r#"mkdir bin parts && cp "$0" bin && cp "$0-agent" parts && echo kernel >parts/cloche-kernel
            bin/cloche __describe | head -1 >parts/RELEASE && tar -czf good.tar.gz parts"#);
        install
    }

    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        let (code, stdout, stderr) =
            outcome(shell.args(["-ec", script]).arg(program("cloche")).current_dir(&self.0).output());
        assert_eq!(code, 0, "{stderr}");
        stdout
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn cloche(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.path("bin/cloche"));
        command.args(arguments).current_dir(&self.0).stdin(Stdio::null()).stderr(Stdio::piped());
        command.env_clear().env("CLOCHE_HOME", self.path("data")).env("CLOCHE_ENGINE", "process");
        command.env("PATH", self.path("bin"));
        command
    }

    fn stored(&self) -> String {
        self.sh("mkdir -p data && find data -mindepth 3 ! -name .lock -printf '%f\n' | sort")
    }

    /// The release and the folder are masked.
    fn refusal(&self, arguments: &[&str]) -> String {
        let (code, _, stderr) = outcome(self.cloche(arguments).output());
        assert_eq!(code, 125, "{stderr}");
        let release = self.sh("bin/cloche __describe | head -1");
        let said = stderr.replace(release.trim(), "RELEASE").replace(self.0.path().to_str().unwrap(), "");
        format!("$ cloche {}\n{said}\n", arguments.join(" "))
    }
}

#[test]
fn several_at_once_complete_the_install_and_clear_what_a_killed_one_left() {
    let install = Install::new();
    install.sh("mkdir -p data/runtimes/$(cat parts/RELEASE)/.making-killed/target");
    let setups = [(); 4].map(|()| install.cloche(&["setup", "--from", "good.tar.gz"]).spawn().unwrap());
    for setup in setups {
        let (code, _, stderr) = outcome(setup.wait_with_output());
        assert!(code == 0 && stderr.contains("is complete"), "{stderr}");
    }
    assert_eq!(install.stored(), "cloche-agent\ncloche-kernel\n");
    install.sh(r#"cmp data/runtimes/*/cloche-agent "$0-agent""#);
    assert_eq!(outcome(install.cloche(&["run", "/usr/bin/echo", "42"]).output()).1, "42\n");
    // With nothing to do, it needs no tools.
    assert_eq!(outcome(install.cloche(&["setup"]).output()).0, 0);
}

#[test]
fn only_what_is_missing_is_added() {
    let install = Install::new();
    install.sh("cp parts/cloche-agent bin");
    assert_eq!(outcome(install.cloche(&["setup", "--from", "good.tar.gz"]).output()).0, 0);
    assert_eq!(install.stored(), "cloche-kernel\n");
}

#[test]
fn parts_of_another_release_are_not_found() {
    let install = Install::new();
    install
        .sh(r#"mkdir -p data/runtimes && cp -r parts data/runtimes/0.1.0-0000000000000000 && cp "$0" parts"#);
    let mut run = install.cloche(&["run", "true"]);
    let (code, _, stderr) = outcome(run.env("PATH", install.path("parts")).output());
    let own = format!("this install's `cloche` is `{}`", install.path("bin/cloche").display());
    assert!(code == 125 && stderr.contains("run `cloche setup`") && stderr.contains(&own), "{stderr}");
}

#[test]
fn a_refusal_says_why_and_keeps_nothing() {
    let install = Install::new();
    install.sh("head -c -8 good.tar.gz >damaged.tar.gz && echo 1234567 >>damaged.tar.gz
        tar -czf unnamed.tar.gz --exclude RELEASE parts
        rm parts/cloche-kernel && ln -s /etc/passwd parts/cloche-kernel && tar -czf linked.tar.gz parts
        echo 0.0.9-0000000000000000 >parts/RELEASE && tar -czf older.tar.gz parts");
    let mut transcript = install.refusal(&["run", "true"]) + &install.refusal(&["setup"]);
    for name in ["absent", "damaged", "unnamed", "linked", "older"] {
        transcript += &install.refusal(&["setup", "--from", &format!("{name}.tar.gz")]);
    }
    assert_eq!(install.stored(), "");
    insta::assert_snapshot!(transcript);
}
