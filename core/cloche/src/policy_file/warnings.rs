//! What is valid in a policy, and probably not meant.

use cloche_policy::{Name, Policy, Protocol, Rule};

use super::grants::Grants;
use super::{MachinePolicy, PolicyFile};
use crate::Result;
use crate::network::Network;
use crate::programs::Reach;

/// Anyone can have a bucket or a function at or below these. The public suffix list has only some of their parts.
const SHARED_STORAGE: [&str; 17] = [
    "aliyuncs.com",
    "amazonaws.com",
    "amazonaws.com.cn",
    "azureedge.net",
    "backblazeb2.com",
    "cloudfront.net",
    "core.windows.net",
    "digitaloceanspaces.com",
    "dropboxusercontent.com",
    "githubusercontent.com",
    "googleapis.com",
    "googleusercontent.com",
    "linodeobjects.com",
    "myqcloud.com",
    "r2.cloudflarestorage.com",
    "storage.yandexcloud.net",
    "wasabisys.com",
];

impl PolicyFile {
    /// Rules that have no effect, wildcards under which anyone can have a name, and what is beyond the
    /// machine-wide ceiling. Under a ceiling a preset asks its client, so this may block.
    pub fn warnings(&self) -> Result<Vec<String>> {
        let (builder, mut warnings) = (&self.builder, Vec::new());
        for network in std::iter::once(&builder.network).chain(builder.setup.iter().map(|step| &step.network))
        {
            let own = Network { presets: Vec::new(), ..network.clone() };
            let policy: Policy = own.policy(&Reach::default())?.0;
            warnings.extend(policy.shadows().iter().map(ToString::to_string));
            warnings.extend(policy.allow.iter().filter_map(strangers_under));
            warnings.extend(policy.allow.iter().filter_map(endpoint_left_open));
            warnings.extend(policy.allow.iter().filter(|rule| rule.programs().is_some()).map(|rule| {
                format!("`{rule}` rests on the guest's word, so hostile code there can pass as that program")
            }));
        }
        if let Some(ceiling) = MachinePolicy::load()?.ceiling {
            let gains = ceiling.exceeded_by(&Grants::expanded(builder)?, &Reach::default())?.0;
            warnings.extend(gains.iter().map(|gain| format!("beyond the machine-wide ceiling: {gain}")));
        }
        Ok(warnings)
    }
}

fn strangers_under(rule: &Rule) -> Option<String> {
    let Some((parent, is_deep)) = rule.wildcard_parent() else {
        return rule
            .has_wildcard_host()
            .then(|| format!("`{rule}` allows every host, so data can go anywhere"));
    };
    let is_within = |inner: &str, outer: &str| {
        inner.strip_suffix(outer).is_some_and(|front| front.is_empty() || front.ends_with('.'))
    };
    let is_shared =
        |domain: &&str| is_within(parent.as_str(), domain) || (is_deep && is_within(domain, parent.as_str()));
    let what = match SHARED_STORAGE.into_iter().find(is_shared) {
        _ if is_public_suffix(parent) => format!("the public suffix `{parent}`"),
        Some(domain) => format!("the shared storage domain `{domain}`"),
        None => return None,
    };
    Some(format!("`{rule}` is a wildcard over {what}, where anyone can have a name and receive data"))
}

fn endpoint_left_open(rule: &Rule) -> Option<String> {
    let is_open = matches!(rule.protocol()?, Protocol::Graphql(_) | Protocol::Mcp(_)) && !rule.has_path();
    is_open.then(|| {
        format!("`{rule}` has no path, so what looks like its protocol reaches every other path too")
    })
}

/// Whether a name just below it is registrable, or a suffix itself.
fn is_public_suffix(parent: &Name) -> bool {
    let below = format!("x.{parent}");
    psl::suffix(below.as_bytes())
        .is_some_and(|suffix| suffix.is_known() && suffix.as_bytes().len() >= parent.as_str().len())
}

#[cfg(test)]
mod tests {
    use super::strangers_under;

    #[test]
    fn a_wildcard_is_warned_of_where_strangers_have_names() {
        let warning = |rule: &str| strangers_under(&rule.parse().unwrap()).unwrap_or_default();
        for rule in ["*.com", "**.co.uk", "GET *.github.io/docs/**", "*.s3.amazonaws.com", "*.ck", "*.中国"]
        {
            assert!(warning(rule).contains("the public suffix"), "{rule}");
        }
        for rule in
            ["**.amazonaws.com", "*.storage.googleapis.com", "**.windows.net", "*.r2.cloudflarestorage.com"]
        {
            assert!(warning(rule).contains("anyone can have a name"), "{rule}");
        }
        for rule in [
            "*.example.co.uk",
            "**.acme.github.io",
            "github.io",
            "*.internal",
            "*.notamazonaws.com",
            "10.0.0.0/8",
        ] {
            assert_eq!(warning(rule), "", "{rule}");
        }
    }
}
