//! Any value comes back from the form that git writes it in, and nothing before it hides it.

use cloche_workspace::fuzzing::read_git_settings;

pub fn check(bytes: &[u8]) {
    let escaped = bytes.iter().flat_map(|byte| match byte {
        b'\n' => b"\\n".to_vec(),
        b'"' | b'\\' => vec![b'\\', *byte],
        _ => vec![*byte],
    });
    // A last backslash takes the first line end.
    let text =
        [bytes, b"\n\n[Core \"]\"] hooksPath = \"", &escaped.collect::<Vec<_>>(), b"\" # no more"].concat();
    let last = read_git_settings(&text).pop().unwrap();
    assert_eq!((last.name.as_str(), &last.value[..]), ("core.hookspath", bytes));
}
