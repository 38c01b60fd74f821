//! What cloche adds to the root of a stored image.

use cloche_protocol::ByteBuf;
use cloche_protocol::agent::Entry;

use crate::host;

/// On the host's kernel there is one user, so apt has none to change to.
const APT_SETTINGS: &str = "APT::Sandbox::User \"root\";\n";

/// The guest will trust `certificates` as well as the image's own CAs, or the host's if it has none.
pub fn files(certificates: &str, working_dir: Option<&str>, has_one_user: bool) -> Vec<(String, Entry)> {
    let folder = |path: &str, mode| (path.to_owned(), Entry::Folder { mode, owner: 0 });
    let text = || ByteBuf::from(certificates);
    let mut files = vec![folder("/etc", 0o755), folder("/tmp", 0o1777)];
    files.extend(host::common_files(certificates));
    for (index, path) in host::BUNDLES.into_iter().enumerate() {
        files.push((
            path.into(),
            Entry::Addition { text: text(), fallback: (index == 0).then(|| host::bundle("").into()) },
        ));
    }
    // `update-ca-certificates` makes the bundle anew, from here among other places.
    files.push(("/usr/local/share/ca-certificates/cloche.crt".into(), Entry::File(text())));
    files.extend(
        has_one_user
            .then(|| ("/etc/apt/apt.conf.d/00cloche".into(), Entry::File(ByteBuf::from(APT_SETTINGS)))),
    );
    files.extend(working_dir.map(|path| folder(path, 0o755)));
    files
}
