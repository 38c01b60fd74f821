//! What any server of the tests needs: a name, an address, a folder, and a certificate from a CA of its own.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use cloche::SandboxBuilder;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use tempfile::TempDir;

/// Its folder holds `ca.pem`, `cert.pem` and `key.pem`.
pub struct Site {
    pub name: String,
    pub ip: IpAddr,
    folder: TempDir,
}

/// Each server has an address of its own, so that several can have port 443.
pub(crate) fn own_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(Ipv4Addr::new(127, 0, 1, 1).to_bits());
    NEXT.fetch_add(1, Ordering::Relaxed).into()
}

impl Site {
    pub fn new(name: &str) -> Self {
        Self::at(name, own_address().into())
    }

    pub fn at(name: &str, ip: IpAddr) -> Self {
        let site = Self { name: name.into(), ip, folder: TempDir::new().unwrap() };
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, format!("CA in {}", site.ca().display()));
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
        let (mut leaf, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        leaf.use_authority_key_identifier_extension = true;
        site.write("ca.pem", ca.pem());
        site.write("cert.pem", leaf.signed_by(&key, &ca).unwrap().pem());
        site.write("key.pem", key.serialize_pem());
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn ca(&self) -> PathBuf {
        self.path("ca.pem")
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// A file's text, or nothing.
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Makes the site reachable and trusted, and allows nothing.
    pub fn known_to(&self, builder: SandboxBuilder) -> SandboxBuilder {
        builder.resolve(&self.name, self.ip).upstream_ca(self.ca())
    }

    /// The same, as flags.
    pub fn flags(&self) -> Vec<String> {
        vec![format!("--resolve={}={}", self.name, self.ip), format!("--upstream-ca={}", self.ca().display())]
    }
}
