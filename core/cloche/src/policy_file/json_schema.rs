//! The file's JSON Schema, for editors. It knows the keys and their shapes; only loading checks values.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::PolicyFile;
use super::schema::{File, LongRule, RuleEntry};

/// A value that is read as text, however YAML would type it.
pub struct Scalar;
pub struct EngineName;
pub struct WorkspaceMode;

impl PolicyFile {
    /// The JSON Schema of a policy file.
    pub fn json_schema() -> String {
        // Many keys may be absent and may not be blank.
        let no_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
        let schema = SchemaSettings::draft07()
            .with_transform(no_defaults)
            .into_generator()
            .into_root_schema_for::<File>();
        format!("{:#}\n", schema.as_value())
    }
}

macro_rules! described {
    ($($kind:ident($types:pat) => $schema:tt,)*) => {$(
        impl JsonSchema for $kind {
            fn schema_name() -> Cow<'static, str> {
                stringify!($kind).into()
            }

            fn json_schema($types: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

described! {
    Scalar(_) => { "type": ["string", "number", "boolean"] },
    EngineName(_) => { "enum": ["krun", "qemu", "process"] },
    WorkspaceMode(_) => {
        "description": "`review` is a copy whose changes wait for `apply`, `rw` is live, and `ro` a read-only copy.",
        "enum": ["review", "rw", "ro"],
    },
    RuleEntry(types) => {
        "description": "`[METHOD[,METHOD…] ]HOST[:PORT[-PORT]][/PATH]`, or the long form.",
        "anyOf": [{ "type": "string" }, types.subschema_for::<LongRule>()],
    },
}
