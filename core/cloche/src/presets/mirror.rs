//! From a URL in a client's settings to a read-only rule.

use cloche_policy::{Host, Rule, printable};

use super::Preset;

/// Hosts on which anybody can publish, and how many segments of a path name the owner. Only the
/// owner's part is opened. A host that has its owner in its own name needs no entry.
const SHARED_HOSTS: [(&str, usize); 8] = [
    ("storage.googleapis.com", 1),
    ("storage.cloud.google.com", 1),
    ("commondatastorage.googleapis.com", 1),
    ("storage.yandexcloud.net", 1),
    ("github.com", 2),
    ("raw.githubusercontent.com", 2),
    ("bitbucket.org", 2),
    ("gitlab.com", 4),
];
/// Clouds whose buckets are named by the path, where a host is only the cloud and a region.
const REGIONAL_CLOUDS: [&str; 3] = ["digitaloceanspaces.com", "linodeobjects.com", "aliyuncs.com"];

impl Preset {
    /// Allows reading from a URL's host, and gives the URL by which the guest reaches it. `None` for
    /// one that is not on the web, or that cannot be opened safely.
    pub(super) fn open(&mut self, url: &str) -> Option<String> {
        let (scheme, rest) = url.trim().split_once("://")?;
        let scheme = ["https", "http"].into_iter().find(|known| scheme.eq_ignore_ascii_case(known))?;
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, place) =
            authority.rsplit_once('@').map_or((None, authority), |(login, place)| (Some(login), place));
        let (host, port) =
            place.split_at(place.rfind(':').filter(|_| !place.ends_with(']')).unwrap_or(place.len()));
        // A rule would read `*` and ranges.
        if port.strip_prefix(':').is_some_and(|port| port.parse::<u16>().is_err()) {
            return self.leave_out("a URL whose port is not valid");
        }
        let host = match host.parse() {
            Ok(Host::Address(address)) if address.is_loopback() => "host.internal".into(),
            Ok(Host::Name(name)) if name.as_str() == "localhost" => "host.internal".into(),
            Ok(host) => host.to_string(),
            Err(_) => return self.leave_out("a URL whose host is not valid"),
        };
        let path = path.split(['?', '#']).next().unwrap_or_default();
        if path.split('/').any(looks_like_a_token) {
            return self.leave_out(&format!("{host}, as its URL seems to hold a token"));
        }
        let (port, depth) = (if (scheme, port) == ("https", ":443") { "" } else { port }, owner_depth(&host));
        let owner: Vec<_> = path
            .split('/')
            .skip(1)
            .take(depth)
            .filter(|part| !part.is_empty() && !part.contains(['*', '{']))
            .collect();
        if owner.len() < depth {
            return self.leave_out(&format!("{host}, as all of that host would be opened"));
        }
        let scope = if owner.is_empty() { String::new() } else { format!("/{}/**", owner.join("/")) };
        // A plain mirror may redirect to its own HTTPS.
        let base = if scheme == "http" && port.is_empty() && host != "host.internal" {
            host.clone()
        } else {
            format!("{scheme}://{host}{port}")
        };
        let text = format!("GET,HEAD {base}{scope}");
        let Ok(rule) = text.parse().and_then(Rule::into_allow) else {
            return self.leave_out(&format!("a URL of {host} that is not valid"));
        };
        if !self.allow.contains(&text) {
            self.allow.push(text);
        }
        if !self.mirrors.contains(&rule) {
            self.mirrors.push(rule);
        }
        if login.is_some() {
            self.leave_out(&format!("your login to {host}; give it as a secret"));
        }
        Some(format!("{scheme}://{host}{port}{}", path.replace(char::is_whitespace, "%20")))
    }

    pub(super) fn leave_out(&mut self, what: &str) -> Option<String> {
        let notice = format!("the preset `{}` left out {}", self.name, printable(what.as_bytes(), 300));
        self.notices.extend(Some(notice).filter(|notice| !self.notices.contains(notice)));
        None
    }
}

/// No word mixes digits, capitals and small letters so often.
fn looks_like_a_token(part: &str) -> bool {
    let kind = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let changes = part.as_bytes().windows(2).filter(|pair| kind(&pair[0]) != kind(&pair[1])).count();
    part.len() >= 16
        && part.contains(|c: char| c.is_ascii_uppercase())
        && part.contains(|c: char| c.is_ascii_lowercase())
        && changes * 5 >= part.len() * 2
}

fn owner_depth(host: &str) -> usize {
    let (first, parent) = host.split_once('.').unwrap_or((host, ""));
    let is_path_style = first == "s3"
        || first.starts_with("s3-")
        || first == "objectstorage"
        || REGIONAL_CLOUDS.contains(&parent);
    let listed = SHARED_HOSTS.iter().find(|(shared, _)| host == *shared);
    listed.map_or(is_path_style.into(), |(_, depth)| *depth)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_opens_its_host_for_reading_and_never_a_whole_cloud() {
        for (url, rule, guests) in [
            ("https://Mirror.test/pypi/simple", "https://mirror.test", "https://mirror.test/pypi/simple"),
            (
                "https://me:hunter2@mirror.test:8443?key=hunter2",
                "https://mirror.test:8443",
                "https://mirror.test:8443",
            ),
            ("http://mirror.test/debian/", "mirror.test", "http://mirror.test/debian/"),
            ("http://127.0.0.1:3141/root/", "http://host.internal:3141", "http://host.internal:3141/root/"),
            ("http://10.0.0.5:8081/", "http://10.0.0.5:8081", "http://10.0.0.5:8081/"),
            (
                "https://acme.s3.amazonaws.com/",
                "https://acme.s3.amazonaws.com",
                "https://acme.s3.amazonaws.com/",
            ),
            (
                "https://s3.eu-west-1.amazonaws.com/acme/x",
                "https://s3.eu-west-1.amazonaws.com/acme/**",
                "https://s3.eu-west-1.amazonaws.com/acme/x",
            ),
            (
                "https://storage.googleapis.com/acme",
                "https://storage.googleapis.com/acme/**",
                "https://storage.googleapis.com/acme",
            ),
        ] {
            let mut preset = Preset::default();
            assert_eq!(
                (preset.open(url).unwrap(), &preset.allow),
                (guests.into(), &vec![format!("GET,HEAD {rule}")])
            );
            assert!(!format!("{preset:?}").contains("hunter2"));
        }
        for url in [
            "https://storage.googleapis.com/",
            "https://s3.amazonaws.com/*/x",
            "https://*.test/",
            "https://mirror.test:*/",
            "http://mirror.test:1-65535/",
            "https://mirror.test/mAd3uP7oKeN9xQ2z/simple",
            "https://github.com/acme",
        ] {
            let mut preset = Preset::default();
            assert_eq!((preset.open(url), preset.allow.len(), preset.notices.len()), (None, 0, 1), "{url}");
        }
    }
}
