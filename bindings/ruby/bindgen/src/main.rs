//! Writes uniffi's Ruby for a library: `cloche-ruby-bindgen LIBRARY CONFIG FOLDER`.

use uniffi_bindgen::bindings::{GenerateOptions, TargetLanguage, generate};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, library, config, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: cloche-ruby-bindgen LIBRARY CONFIG FOLDER".into());
    };
    Ok(generate(GenerateOptions {
        languages: vec![TargetLanguage::Ruby],
        source: library.into(),
        config_override: Some(config.into()),
        out_dir: folder.into(),
        ..GenerateOptions::default()
    })?)
}
