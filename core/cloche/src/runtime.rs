//! Finds the executable, the agent and the kernel.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::{Error, ErrorCode, Result, Runtime, quoted};

const FILES: [&str; 3] = ["cloche", "cloche-agent", "cloche-kernel"];

static PACKAGED: OnceLock<PathBuf> = OnceLock::new();

/// Names the folder in which a package, such as a wheel, carries the runtime. Only the first call counts.
pub fn set_packaged_runtime(folder: impl Into<PathBuf>) {
    PACKAGED.get_or_init(|| folder.into());
}

/// Finds the runtime: in `CLOCHE_RUNTIME` alone if that is set, else in the package's folder alone if
/// there is one, else beside this program, else beside `cloche` on `PATH`.
pub fn find_runtime() -> Result<Runtime> {
    if let Some(folder) = std::env::var_os("CLOCHE_RUNTIME").filter(|folder| !folder.is_empty()) {
        return search([("CLOCHE_RUNTIME", Some(folder.into()))]);
    }
    if let Some(folder) = PACKAGED.get() {
        return search([("in the package", Some(folder.clone()))]);
    }
    let folder_of = |program: PathBuf| program.parent().map(Path::to_owned);
    search([
        ("beside this program", std::env::current_exe().ok().and_then(folder_of)),
        ("beside `cloche` on PATH", cloche_platform::machine::find_program(FILES[0]).and_then(folder_of)),
    ])
}

fn search<const N: usize>(places: [(&str, Option<PathBuf>); N]) -> Result<Runtime> {
    let mut tried = Vec::new();
    for (place, folder) in places {
        let Some(folder) = folder.and_then(|folder| std::path::absolute(folder).ok()) else {
            tried.push(format!("{place}, there is no such folder"));
            continue;
        };
        match FILES.iter().find(|name| !folder.join(name).is_file()) {
            Some(name) => tried.push(format!("{place}, {} has no `{name}`", quoted(&folder))),
            None => {
                let [executable, agent, kernel] = FILES.map(|name| folder.join(name));
                return Ok(Runtime { executable, agent, kernel });
            }
        }
    }
    Err(Error::new(
        ErrorCode::RuntimeMissing,
        format!("cloche's runtime was not found: {}", tried.join("; ")),
        "run `make install`, or `make build` and set CLOCHE_RUNTIME to its `target/release`",
    ))
}
