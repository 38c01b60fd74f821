//! The store of images.

use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use cloche_image::{Config, Image, Options, Store};
pub use cloche_image::{ImageInfo, Progress};
use tempfile::NamedTempFile;

use crate::network::Network;
use crate::programs::Reach;
use crate::proxy::{self, ProxyUrl};
use crate::{Error, Result, home, invalid};

/// The name of the image that needs no download.
pub(crate) const HOST: &str = "host";

/// The user's stored images. Calls block.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Images {
    pub(crate) network: Network,
    pub(crate) observer: Option<Observer>,
}

/// Is told how far a pull, an import or a setup step has come.
#[derive(Clone)]
pub(crate) struct Observer(pub Arc<dyn Fn(Progress) + Send + Sync>);

/// An image that a sandbox runs. It stays in the store for as long as this is kept.
#[derive(Clone)]
pub(crate) struct Chosen {
    pub files: Arc<Image>,
    pub config: Config,
}

impl Images {
    /// Also trusts the CAs in this file for registries.
    pub fn upstream_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.network.upstream_cas.push(file.into());
        self
    }

    /// As [`SandboxBuilder::proxy`](crate::SandboxBuilder::proxy).
    pub fn proxy(mut self, url: impl Into<String>) -> Self {
        self.network.proxy = Some(ProxyUrl(url.into().into()));
        self
    }

    /// Calls `observe`, from any thread, as a pull or an import goes on.
    pub fn on_progress(mut self, observe: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.observer = Some(Observer(Arc::new(observe)));
        self
    }

    /// Asks the registry what a reference means now, and stores that. Gives the image's id.
    pub fn pull(&self, reference: &str) -> Result<String> {
        Ok(store()?.pull(reference, &self.options()?)?.id().into())
    }

    /// Stores an OCI layout (`oci:DIR[:TAG]`), an archive or a folder. Gives the image's id.
    pub fn import(&self, source: &str, name: Option<&str>) -> Result<String> {
        if name == Some(HOST) {
            return Err(invalid("`host` is the name of this machine's own image", "choose another"));
        }
        Ok(store()?.import(source, name, &self.options()?)?.id().into())
    }

    /// What is stored.
    pub fn list(&self) -> Result<Vec<ImageInfo>> {
        store()?.list()
    }

    /// Removes a name, and its image once no other name or sandbox has that.
    pub fn remove(&self, name_or_id: &str) -> Result<()> {
        store()?.remove(name_or_id)
    }

    /// Removes the images that have no name and no sandbox, the results of setup steps, and what killed
    /// work has left. Gives the bytes freed.
    pub fn prune(&self) -> Result<u64> {
        let store = store()?;
        let is_of_setup = |image: &ImageInfo| {
            image.name.as_ref().is_some_and(|name| name.starts_with(crate::setup::PREFIX))
        };
        let of_setup: Vec<_> = store.list()?.into_iter().filter(is_of_setup).collect();
        of_setup.iter().filter_map(|image| image.name.as_ref()).try_for_each(|name| store.remove(name))?;
        let left = store.list()?;
        let gone = of_setup.iter().filter(|image| !left.iter().any(|other| other.id == image.id));
        let abandoned = fs::read_dir(scratch_folder()?).into_iter().flatten().flatten().filter_map(|entry| {
            let file = File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok())?;
            fs::remove_file(entry.path()).and_then(|()| file.metadata()).ok().map(|file| file.len())
        });
        Ok(gone.map(|image| image.size).chain(abandoned).sum::<u64>() + store.prune()?)
    }

    /// A pull may run a login's helper, which must not be one that a guest wrote.
    pub(crate) fn get(&self, source: &str, reach: &Reach) -> Result<Chosen> {
        let store = store()?.with_variables(reach.environment().into_iter().collect());
        let image = store.get(source, &self.options()?)?;
        Ok(Chosen { config: image.config().clone(), files: image.into() })
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let proxies = proxy::proxies(self.network.proxy.as_ref(), &self.network.no_proxy)?.into();
        Ok(Options {
            upstream_cas: self.network.upstream_cas.clone(),
            proxies,
            progress: self.observer.clone().map(|observer| observer.0),
        })
    }
}

/// The image of a sandbox that names none, unless that is `host`.
pub(crate) fn default() -> Result<Option<String>> {
    let named = std::env::var_os("CLOCHE_IMAGE").filter(|image| !image.is_empty());
    named
        .map(OsString::into_string)
        .transpose()
        .map_err(|_| invalid("CLOCHE_IMAGE is not UTF-8", "rename the image"))
}

/// The images that the runtime's guest can run.
pub(crate) fn store() -> Result<Store> {
    Store::open(crate::runtime::guest_architecture())
}

/// A file that `prune` leaves alone while it is open.
pub(crate) fn scratch_file() -> Result<NamedTempFile> {
    let folder = scratch_folder()?;
    let file =
        cloche_platform::files::create_private_folder(&folder).and_then(|()| NamedTempFile::new_in(&folder));
    file.and_then(|file| file.as_file().lock().map(|()| file))
        .map_err(|error| Error::io("make a temporary file", error))
}

fn scratch_folder() -> Result<PathBuf> {
    Ok(home::folder("images")?.join("tmp"))
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

impl fmt::Debug for Chosen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.files.id())
    }
}
