//! Whom TLS trusts: the system's CAs, the caller's, and for each server those in Docker's `certs.d`.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cloche_protocol::{Error, ErrorCode};
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::Result;
use crate::errors::{cannot_read, quoted_path, unavailable};

const CA_LIMIT: u64 = 1 << 20;

type Certificates = Vec<CertificateDer<'static>>;

pub struct Trust {
    named: Certificates,
    folders: Vec<PathBuf>,
    system: OnceLock<Certificates>,
    configs: Mutex<HashMap<String, Arc<ClientConfig>>>,
}

impl Trust {
    pub fn new(cas: &[PathBuf], folders: Vec<PathBuf>) -> Result<Self> {
        let named = cas.iter().map(|path| authorities_in(path)).collect::<Result<Vec<_>>>()?.concat();
        Ok(Self { named, folders, system: OnceLock::new(), configs: Mutex::default() })
    }

    pub fn config(&self, authority: &str) -> Result<Arc<ClientConfig>> {
        let mut configs = self.configs.lock().unwrap_or_else(PoisonError::into_inner);
        if !configs.contains_key(authority) {
            configs.insert(authority.into(), self.new_config(authority)?.into());
        }
        Ok(configs[authority].clone())
    }

    fn new_config(&self, authority: &str) -> Result<ClientConfig> {
        let listings = self.folders.iter().filter_map(|folder| fs::read_dir(folder.join(authority)).ok());
        let mut files: Vec<_> = listings.flatten().flatten().map(|entry| entry.path()).collect();
        files.sort();
        let ending_in =
            |ending| files.iter().filter(move |path| path.extension().is_some_and(|it| it == ending));
        let mut named = self.named.clone();
        for path in ending_in("crt") {
            named.extend(authorities_in(path)?);
        }

        let system = self.system.get_or_init(cloche_trust::system_certificates);
        let builder = cloche_trust::client(system, named, &[]).ok_or_else(|| {
            unavailable(
                "this machine trusts no CA",
                "install `ca-certificates`, or give `--upstream-ca FILE`",
            )
        })?;
        let Some(path) = ending_in("cert").next() else { return Ok(builder.with_no_client_auth()) };
        let with_identity = || {
            let chain = CertificateDer::pem_file_iter(path).ok()?.collect::<Result<_, _>>().ok()?;
            builder
                .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(path.with_extension("key")).ok()?)
                .ok()
        };
        with_identity().ok_or_else(|| {
            unavailable(
                format!("cannot use the client's certificate {}", quoted_path(path)),
                "keep its key beside it, readable and in PEM, with the ending `.key`",
            )
        })
    }
}

fn authorities_in(path: &Path) -> Result<Certificates> {
    let mut contents = Vec::new();
    let read = fs::File::open(path).and_then(|file| file.take(CA_LIMIT + 1).read_to_end(&mut contents));
    if read.map_err(|error| cannot_read(path, error))? as u64 > CA_LIMIT {
        let message = format!("the CA {} is larger than 1 MiB", quoted_path(path));
        return Err(Error::new(ErrorCode::InvalidArgument, message, "give a file of certificates alone"));
    }
    cloche_trust::certificates_in(&contents).ok_or_else(|| {
        Error::new(
            ErrorCode::InvalidArgument,
            format!("the CA {} is not a file of valid certificates", quoted_path(path)),
            "give a PEM file, with a `-----BEGIN CERTIFICATE-----` block for each CA",
        )
    })
}
