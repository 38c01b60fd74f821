//! GraphQL over HTTP. Every operation in a document counts, whichever one the request names.

use std::collections::{HashMap, HashSet};

use apollo_parser::Parser;
use apollo_parser::cst::{Definition, Selection, SelectionSet};
use cloche_policy::{Action, Operation};
use hyper::http::request::Parts;
use serde_json::Value;

use super::json::{self, Object};
use super::{ACTION_LIMIT, Start, Unread, media_type, parameters};

pub const SIZE_LIMIT: usize = 1 << 20;
const DEPTH_LIMIT: usize = 64;
/// Of one document; spaces count too.
const TOKEN_LIMIT: usize = 200_000;
const KEYS: [&str; 4] = ["query", "operationName", "variables", "extensions"];

pub fn read(head: &Parts, body: Start<'_>) -> Result<Vec<Action>, Unread> {
    let requests = match head.method.as_str() {
        "GET" => body.check_empty().and_then(|()| in_query(head)).map(|request| vec![request])?,
        // Some servers prefer what is in the query.
        "POST" if head.uri.query().is_some() => return Err("it is a POST with a query in its URL".into()),
        "POST" => {
            let (kind, text) = (media_type(head)?, body.whole(SIZE_LIMIT, "1 MiB in a GraphQL request")?);
            match &*kind {
                "application/json" => json::objects(text, &KEYS)?,
                "application/graphql" => {
                    return actions(str::from_utf8(text).map_err(|_| "it is not UTF-8")?);
                }
                _ => return Err("its content type is not JSON".into()),
            }
        }
        _ => return Err("it is not a GET or a POST".into()),
    };
    let mut all = Vec::new();
    for request in requests {
        // The server would run the document that it has stored, which is not seen here.
        let is_stored = |key: &String| key.to_uppercase().contains("PERSISTED");
        match (request.get("query"), request.get("extensions").unwrap_or(&Value::Null)) {
            (_, Value::Object(extensions)) if extensions.keys().any(is_stored) => {
                return Err("it is a persisted query".into());
            }
            (Some(Value::String(document)), Value::Null | Value::Object(_)) => all.extend(actions(document)?),
            _ => return Err("it has no `query`, or `extensions` that are not an object".into()),
        }
    }
    Ok(all)
}

fn in_query(head: &Parts) -> Result<Object, Unread> {
    let mut request = Object::new();
    for (name, text) in parameters(head)? {
        let value = if name == "extensions" { json::parse(text.as_bytes())? } else { text.into() };
        if request.insert(name, value).is_some() {
            return Err("a parameter is repeated".into());
        }
    }
    json::check_keys(&request, &KEYS).map(|()| request)
}

fn actions(document: &str) -> Result<Vec<Action>, Unread> {
    // Servers differ on whether these end a comment.
    let is_doubtful = |letter: char| {
        (letter.is_control() && !matches!(letter, '\t' | '\n' | '\r'))
            || matches!(letter, '\u{2028}' | '\u{2029}')
    };
    if document.contains(is_doubtful) || document.split('\r').skip(1).any(|rest| !rest.starts_with('\n')) {
        return Err("it has a control character or an unusual line end".into());
    }
    // And on where these end a block string.
    if document.contains(r#""""""#) || document.contains(r#"\""""#) {
        return Err("it has four quotes in a row, or a `\\` before three; put that text in a variable".into());
    }
    let tree = Parser::new(document).recursion_limit(DEPTH_LIMIT).token_limit(TOKEN_LIMIT).parse();
    if tree.errors().any(|error| error.is_limit()) {
        return Err(Unread::Beyond("64 levels or 200,000 tokens in a GraphQL document"));
    } else if let Some(error) = tree.errors().next() {
        return Err(error.message().into());
    }
    let (mut waiting, mut fragments) = (Vec::new(), HashMap::new());
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => {
                let kind = match operation.operation_type() {
                    Some(kind) if kind.mutation_token().is_some() => Operation::Mutation,
                    Some(kind) if kind.subscription_token().is_some() => Operation::Subscription,
                    _ => Operation::Query,
                };
                waiting.push((kind, operation.selection_set()));
            }
            Definition::FragmentDefinition(fragment) => {
                let name =
                    fragment.fragment_name().and_then(|name| name.name()).ok_or("a fragment has no name")?;
                if fragments.insert(name.text().to_string(), fragment.selection_set()).is_some() {
                    return Err("a fragment is defined twice".into());
                }
            }
            _ => return Err("it defines a schema".into()),
        }
    }
    top_level_fields(waiting, &fragments)
}

/// Each fragment is entered once for a type of operation, so a cycle ends.
fn top_level_fields(
    mut waiting: Vec<(Operation, Option<SelectionSet>)>,
    fragments: &HashMap<String, Option<SelectionSet>>,
) -> Result<Vec<Action>, Unread> {
    let (mut actions, mut entered) = (Vec::new(), HashSet::new());
    while let Some((operation, selections)) = waiting.pop().filter(|_| actions.len() <= ACTION_LIMIT) {
        for selection in selections.ok_or("something selects no fields")?.selections() {
            match selection {
                Selection::Field(field) => {
                    actions.push(Action::Graphql(
                        operation,
                        field.name().ok_or("a field has no name")?.text().to_string(),
                    ));
                }
                Selection::InlineFragment(fragment) => waiting.push((operation, fragment.selection_set())),
                Selection::FragmentSpread(spread) => {
                    let name = spread
                        .fragment_name()
                        .and_then(|name| name.name())
                        .ok_or("a fragment has no name")?;
                    let selections = fragments.get(&*name.text()).ok_or("a fragment is not defined")?;
                    if entered.insert((operation, name.text().to_string())) {
                        waiting.push((operation, selections.clone()));
                    }
                }
            }
        }
    }
    Ok(actions)
}
