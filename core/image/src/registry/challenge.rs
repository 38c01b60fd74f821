//! How a registry asks for a login, in `WWW-Authenticate`.

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String>, scope: Option<String> },
}

impl Challenge {
    /// A header may hold several. Bearer is preferred, as it alone may do without a password.
    pub fn choose<'a>(headers: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut offers: Vec<(String, Vec<(String, String)>)> = Vec::new();
        for item in headers.flat_map(items) {
            let (head, value) = item.split_once('=').unwrap_or((&item, ""));
            let mut words = head.split_whitespace().map(str::to_ascii_lowercase);
            let key = if item.contains('=') { words.next_back() } else { None };
            offers.extend(words.next().map(|scheme| (scheme, Vec::new())));
            if let Some(((_, parameters), key)) = offers.last_mut().zip(key) {
                parameters.push((key, value.trim().into()));
            }
        }
        let offer = |wanted: &str| offers.iter().find(|(scheme, _)| scheme == wanted).map(|(_, it)| it);
        let bearer = offer("bearer").and_then(|parameters| {
            let value =
                |wanted: &str| parameters.iter().find(|(key, _)| key == wanted).map(|(_, it)| it.clone());
            Some(Self::Bearer { realm: value("realm")?, service: value("service"), scope: value("scope") })
        });
        bearer.or(offer("basic").map(|_| Self::Basic))
    }
}

/// Splits at commas outside quotes, and undoes the quoting.
fn items(header: &str) -> Vec<String> {
    let (mut items, mut item, mut is_quoted, mut characters) =
        (Vec::new(), String::new(), false, header.chars());
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => item.extend(characters.next()),
            ',' if !is_quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(character),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_challenges_with_commas_in_quotes() {
        let choose = |header: &str| Challenge::choose([header].into_iter());
        assert_eq!(
            choose(r#"Basic realm="a,b", BEARER Realm="https://a.test/t?x=\"1\"" ,scope="r:a:pull,push""#),
            Some(Challenge::Bearer {
                realm: r#"https://a.test/t?x="1""#.into(),
                service: None,
                scope: Some("r:a:pull,push".into())
            })
        );
        assert_eq!(choose("Negotiate, basic"), Some(Challenge::Basic));
        assert_eq!([choose("Bearer"), choose("=,\"\\"), choose("")], [None, None, None]);
    }
}
