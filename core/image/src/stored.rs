//! What cloche adds to the root of a stored image.

use cloche_protocol::ByteBuf;
use cloche_protocol::agent::{Bundle, Entry};
use cloche_protocol::control::ImageSpec;

use crate::host::{self, BUNDLES, EXTRA_CERTIFICATES, EXTRA_VARIABLE};

/// Where images keep their CAs, besides [`BUNDLES`]: Fedora, and SUSE.
const OTHER_BUNDLES: [&str; 2] =
    ["/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem"];

/// On the host's kernel there is one user, so apt has none to change to.
const APT_SETTINGS: &str = "APT::Sandbox::User \"root\";\n";

/// The guest will trust `certificates` as well as the image's own CAs, or the host's if it has none.
pub fn files(certificates: &str, image: &ImageSpec, has_one_user: bool) -> Vec<(String, Entry)> {
    let folder = |path: &str, mode| (path.to_owned(), Entry::Folder { mode, owner: 0 });
    let bundle = |path: &str, usual: &[&str], fallback, named| {
        let usual = usual.iter().map(|path| (*path).into()).collect();
        (path.to_owned(), Entry::Bundle(Bundle { text: certificates.into(), usual, fallback, named }))
    };
    let named = |is_extra| {
        let variables = image.trust.iter().filter(|(name, _)| (*name == EXTRA_VARIABLE) == is_extra);
        variables.map(|(_, file)| file.clone()).collect()
    };
    let hosts = String::from_utf8_lossy(&host::bundle("")).into();
    let mut files = vec![folder("/etc", 0o755), folder("/tmp", 0o1777)];
    files.extend(host::common_files());
    // cloche's variables name these two, in place of the files that the image's did.
    files.push(bundle(EXTRA_CERTIFICATES, &[], Some(String::new()), named(true)));
    files.push(bundle(BUNDLES[0], &[&BUNDLES[..], &OTHER_BUNDLES].concat(), Some(hosts), named(false)));
    files.extend(BUNDLES[1..].iter().map(|path| bundle(path, &[path], None, Vec::new())));
    // `update-ca-certificates` makes the bundle anew, from here among other places.
    files.push((
        "/usr/local/share/ca-certificates/cloche.crt".into(),
        Entry::File(ByteBuf::from(certificates)),
    ));
    files.extend(
        has_one_user
            .then(|| ("/etc/apt/apt.conf.d/00cloche".into(), Entry::File(ByteBuf::from(APT_SETTINGS)))),
    );
    files.extend(image.working_dir.as_ref().map(|path| folder(path, 0o755)));
    files
}
