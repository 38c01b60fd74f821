//! What rules look into: git, GraphQL and MCP, and also a login's OAuth and git's index and settings.
//! The first byte chooses the check.

#![no_main]

mod protocols {
    pub mod git;
    pub mod git_index;
    pub mod git_settings;
    pub mod graphql;
    pub mod graphql_model;
    pub mod mcp;
    pub mod request;
}
mod support;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    match data {
        [b'r', rest @ ..] => protocols::request::check(rest),
        [b'q', rest @ ..] => protocols::graphql::check_document(rest),
        [b'p', rest @ ..] => protocols::git::check_commands(rest),
        [b'i', rest @ ..] => protocols::git_index::check(rest),
        [b's', rest @ ..] => protocols::git_settings::check(rest),
        [b'm', rest @ ..] => protocols::mcp::check_message(rest),
        [b't', rest @ ..] => protocols::mcp::check_tool_list(rest),
        _ => {}
    }
});
