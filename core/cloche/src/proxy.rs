//! The company proxy: from a setting, else from the variables that curl and most others read.

use std::net::Ipv6Addr;

use cloche_policy::{Host, Rule};
use cloche_protocol::gateway::{Proxies, Proxy, ProxyKind};
use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use crate::{Result, invalid};

/// A proxy's URL. It may hold a password, so it is never shown.
#[derive(Clone)]
pub struct ProxyUrl(pub Zeroizing<String>);

pub fn proxies(chosen: Option<&ProxyUrl>, except: &[String]) -> Result<Proxies> {
    if let Some(bad) = except
        .iter()
        .flat_map(|list| list.split([',', ' ']))
        .find(|entry| !entry.is_empty() && (entry.contains("://") || exceptions(entry).is_empty()))
    {
        return Err(invalid(
            format!("{} cannot be an exception to the proxy", crate::quoted(bad)),
            "give names, addresses or ranges: `.corp.example,10.0.0.0/8`",
        ));
    }
    let listed = variable("no_proxy")
        .map(|(_, list)| list)
        .into_iter()
        .chain(except.iter().cloned())
        .collect::<Vec<_>>()
        .join(",");
    let except = listed.split([',', ' ']).flat_map(exceptions).collect();
    if let Some(url) = chosen {
        let proxy = checked(&url.0)?.map(Ok);
        return Ok(Proxies { for_http: proxy.clone(), for_others: proxy, except });
    }
    let from = |name| {
        let (name, url) = variable(name).or_else(|| variable("all_proxy"))?;
        Some(parse(&Zeroizing::new(url)).map_err(|why| format!("the proxy in {name} {why}")))
    };
    Ok(Proxies { for_http: from("http_proxy"), for_others: from("https_proxy"), except })
}

/// `None` for `none`, which means that no proxy is used.
pub fn checked(url: &str) -> Result<Option<Proxy>> {
    let hint =
        "write `http://[USER:PASSWORD@]HOST:PORT`, the same with `socks5://` or `socks5h://`, or `none`";
    (url != "none").then(|| parse(url).map_err(|why| invalid(format!("the proxy {why}"), hint))).transpose()
}

/// The variable's name as it was found, and its value.
fn variable(name: &str) -> Option<(String, String)> {
    // Under CGI, a client's `Proxy` header becomes `HTTP_PROXY`.
    let is_safe = |name: &String| name != "HTTP_PROXY" || std::env::var_os("REQUEST_METHOD").is_none();
    let value = |name: String| {
        std::env::var(&name).ok().filter(|value| !value.trim().is_empty()).map(|value| (name, value))
    };
    [name.into(), name.to_uppercase()].into_iter().filter(is_safe).find_map(value)
}

fn parse(url: &str) -> Result<Proxy, &'static str> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
    let (kind, default_port) = match scheme.to_ascii_lowercase().as_str() {
        "http" => (ProxyKind::Http, 80),
        "socks5" => (ProxyKind::Socks5, 1080),
        "socks5h" => (ProxyKind::Socks5h, 1080),
        _ => return Err("has a scheme other than http, socks5 and socks5h"),
    };
    let (login, place) = rest.rsplit_once('@').map_or((None, rest), |(login, place)| (Some(login), place));
    let place = place.strip_suffix('/').unwrap_or(place);
    let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
        Some((host, port)) => {
            (host, port.parse().ok().filter(|port: &u16| *port != 0).ok_or("has no valid port")?)
        }
        None => (place, default_port),
    };
    let host: Host = host.parse().map_err(|_| "has no valid host")?;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
    Ok(Proxy {
        kind,
        address: format!("{host}:{port}"),
        login: login.map(|(user, password)| (decode(user), decode(password).into())),
    })
}

/// A name stands for all below it too. As in other programs, an entry that makes no sense is passed over.
fn exceptions(entry: &str) -> Vec<Rule> {
    let name = entry.trim_start_matches("*.").trim_start_matches('.');
    let forms = match entry.split('/').next().unwrap_or_default().parse::<Ipv6Addr>() {
        Ok(_) => vec![format!("[{entry}]")],
        Err(_) => vec![name.into(), format!("**.{name}")],
    };
    forms
        .iter()
        .filter_map(|form| form.parse::<Rule>().ok())
        .filter(|rule| !rule.is_about_requests())
        .collect()
}

impl std::fmt::Debug for ProxyUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ProxyUrl")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_in_their_usual_forms() {
        let read = |url| {
            parse(url).map(|proxy| {
                format!(
                    "{:?} {} {:?}",
                    proxy.kind,
                    proxy.address,
                    proxy.login.map(|(user, password)| user + "/" + &password)
                )
            })
        };
        assert_eq!(read("proxy.test:3128").unwrap(), "Http proxy.test:3128 None");
        assert_eq!(read(" HTTP://a%5Cb:p%40ss:@x@[::1]/").unwrap(), r#"Http [::1]:80 Some("a\\b/p@ss:@x")"#);
        assert_eq!(read("socks5h://10.0.0.1").unwrap(), "Socks5h 10.0.0.1:1080 None");
        for bad in [
            "https://proxy.test",
            "socks4://proxy.test",
            "http://",
            "http://me:hunter2",
            "proxy.test:0",
            "http://proxy.test/a.pac",
        ] {
            assert!(!format!("{:?}", checked(bad).err().unwrap()).contains("hunter2"), "{bad}");
        }
    }

    #[test]
    fn exceptions_cover_names_below_them_and_ranges() {
        let rules: Vec<_> = [".a.test", "b.test:22", "10.0.0.0/8", "fd00::/8", "", "<local>"]
            .into_iter()
            .flat_map(exceptions)
            .collect();
        let is_excepted = |host: &str| rules.iter().any(|rule| rule.covers(&host.parse().unwrap(), 443));
        assert!(["a.test", "x.y.a.test", "10.1.1.1", "[fd00::1]"].into_iter().all(is_excepted));
        assert!(!["xa.test", "b.test", "11.1.1.1"].into_iter().any(is_excepted));
    }
}
