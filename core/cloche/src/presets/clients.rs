//! How pip, npm, Go and apt are asked.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Asker, Preset};
use crate::Result;

/// pip's own parser weighs its files and variables, and knows its defaults.
const PIP_QUESTION: &str = "
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options = create_command('install').parse_args([])[0]
print(json.dumps({
    'indexes': [] if options.no_index else [options.index_url, *options.extra_index_urls],
    'links': options.find_links, 'cert': options.cert, 'trusted': options.trusted_hosts,
    'public_index': PyPI.netloc, 'public_files': PyPI.file_storage_domain,
}))";

#[derive(Deserialize)]
struct PipSettings {
    indexes: Vec<String>,
    links: Vec<String>,
    cert: Option<String>,
    trusted: Vec<String>,
    public_index: String,
    public_files: String,
}

pub fn pip(asker: &Asker, preset: &mut Preset) -> Result<()> {
    let settings: PipSettings = asker.json(asker.command("python3", &["-c", PIP_QUESTION])?)?;
    let [indexes, links] = [settings.indexes, settings.links]
        .map(|urls| urls.iter().filter_map(|url| preset.open(url)).collect::<Vec<_>>());
    if indexes.iter().any(|url| url.split('/').nth(2) == Some(&settings.public_index)) {
        preset.open(&format!("https://{}", settings.public_files));
    }
    preset.trust(settings.cert.or_else(|| std::env::var("REQUESTS_CA_BUNDLE").ok()));
    // pip takes plain HTTP only from its own loopback and from hosts that it is told to trust.
    let local = indexes
        .iter()
        .chain(&links)
        .any(|url| url.starts_with("http://host.internal"))
        .then(|| "host.internal".into());
    let trusted: Vec<_> = settings.trusted.into_iter().chain(local).collect();
    let (first, others) = indexes.split_at(indexes.len().min(1));
    let keys = [
        ("index-url", first),
        ("extra-index-url", others),
        ("find-links", &links),
        ("trusted-host", &trusted),
    ];
    let lines = keys
        .into_iter()
        .filter(|(_, values)| !values.is_empty())
        .map(|(key, values)| format!("{key} = {}\n", values.join(" ")));
    let no_index = if indexes.is_empty() { "no-index = true\n" } else { "" };
    preset.files.push(("/etc/pip.conf".into(), format!("[global]\n{no_index}{}", lines.collect::<String>())));
    Ok(())
}

pub fn npm(asker: &Asker, preset: &mut Preset) -> Result<()> {
    const GUEST_FILE: &str = "/etc/npmrc";
    // With `--global`, no project's file is read.
    let settings: BTreeMap<String, Value> =
        asker.json(asker.command("npm", &["config", "list", "--json", "--global"])?)?;
    // An audit is a POST, which would only be denied.
    let mut file = String::from("audit=false\n");
    // npm hides a URL that looks as if it holds a credential, so its files are read too.
    let texts = ["globalconfig", "userconfig"]
        .map(|key| settings.get(key).and_then(|path| std::fs::read_to_string(path.as_str()?).ok()));
    let written =
        texts.iter().flatten().flat_map(|text| text.lines()).filter_map(|line| line.split_once('='));
    let shown = settings.iter().filter_map(|(key, value)| Some((&**key, value.as_str()?)));
    let urls: BTreeMap<_, _> =
        written.map(|(key, url)| (key.trim(), url.trim().trim_matches('"'))).chain(shown).collect();
    for (key, url) in urls
        .iter()
        .filter(|(key, _)| **key == "registry" || (key.starts_with('@') && key.ends_with(":registry")))
    {
        // A scope must not fall back on the main registry, where anybody may own its name.
        file += &format!("{key}={}\n", preset.open(url).unwrap_or("https://left-out.invalid/".into()));
    }
    if !urls.contains_key("registry") {
        preset.leave_out("the main registry, which npm does not show");
    }
    if file.contains("//host.internal") {
        file += "replace-registry-host=always\n";
    }
    preset.trust(settings.get("cafile").and_then(Value::as_str));
    preset.trust(std::env::var_os("NODE_EXTRA_CA_CERTS"));
    let inline = settings
        .get("ca")
        .into_iter()
        .flat_map(|ca| ca.as_array().map_or(std::slice::from_ref(ca), Vec::as_slice));
    preset.certificates.extend(inline.filter_map(Value::as_str).map(|pem| pem.replace(r"\n", "\n")));
    preset.files.push((GUEST_FILE.into(), file));
    preset.env.push(("NPM_CONFIG_GLOBALCONFIG".into(), GUEST_FILE.into()));
    Ok(())
}

pub fn go(asker: &Asker, preset: &mut Preset) -> Result<()> {
    /// Where the public proxy keeps large modules.
    const PUBLIC_BUCKET: &str = "https://storage.googleapis.com/proxy-golang-org-prod";
    let ask = |arguments| {
        let mut command = asker.command("go", arguments)?;
        command.env("GOTOOLCHAIN", "local");
        Ok::<_, crate::Error>(command)
    };
    let settings: BTreeMap<String, String> =
        asker.json(ask(&["env", "-json", "GOPROXY", "GOSUMDB", "GONOSUMDB"])?)?;
    let setting = |name: &str| settings.get(name).map_or("", String::as_str);
    let mut unset = ask(&["env", "GOPROXY"])?;
    unset.env("GOENV", "off").env_remove("GOPROXY");
    let default = asker.text(unset)?;

    let as_url = |text: &str| if text.contains(":/") { text.into() } else { format!("https://{text}") };
    let mut proxies = Vec::new();
    for proxy in setting("GOPROXY")
        .split([',', '|'])
        .map(str::trim)
        .take_while(|proxy| !["direct", "off"].contains(proxy))
    {
        proxies.extend(preset.open(&as_url(proxy)));
        if default.split(',').next() == Some(proxy) {
            preset.open(PUBLIC_BUCKET);
        }
    }
    // `NAME[+KEY] [URL]`.
    let mut checksums = setting("GOSUMDB").split_whitespace();
    let database = match (checksums.next(), checksums.next()) {
        (None | Some("off"), _) => "off".into(),
        (Some(key), Some(url)) => format!("{key} {}", preset.open(url).unwrap_or_default()),
        (Some(key), None) => {
            preset.open(&as_url(key.split('+').next().unwrap_or(key)));
            key.into()
        }
    };
    let proxies = if proxies.is_empty() { "off".into() } else { proxies.join(",") };
    let env = [("GOPROXY", proxies), ("GOSUMDB", database), ("GONOSUMDB", setting("GONOSUMDB").into())];
    preset.env.extend(
        env.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.into(), value)),
    );
    Ok(())
}

pub fn apt(asker: &Asker, preset: &mut Preset) -> Result<()> {
    let sources = asker
        .text(asker.command("apt-get", &["indextargets", "--no-release-info", "--format", "$(REPO_URI)"])?)?;
    for source in sources.lines().collect::<std::collections::BTreeSet<_>>() {
        let list = source
            .strip_prefix("mirror+file:")
            .and_then(|path| std::fs::read_to_string(path.trim_end_matches('/')).ok());
        if let Some((scheme, _)) =
            source.split_once("://").filter(|(scheme, _)| !["http", "https", "file"].contains(scheme))
        {
            preset.leave_out(&format!("a source with the scheme `{scheme}`"));
        }
        for line in list.as_deref().unwrap_or(source).lines() {
            preset.open(line.split_whitespace().next().unwrap_or_default());
        }
    }
    for line in asker.text(asker.command("apt-config", &["dump", "--format", "%f %v%n", "Acquire"])?)?.lines()
    {
        preset.trust(
            line.split_once(' ')
                .filter(|(key, _)| key.to_ascii_lowercase().ends_with("::cainfo"))
                .map(|(_, file)| file),
        );
    }
    Ok(())
}
