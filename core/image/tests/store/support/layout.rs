//! An image's blobs, to save as an OCI layout or to serve.

use std::collections::BTreeMap;
use std::io::Write;

use serde_json::{Value, json};

use super::Scene;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

#[derive(Clone, Default)]
pub struct Layout {
    pub blobs: BTreeMap<String, Vec<u8>>,
    /// The descriptor of what the tag `v1` names.
    pub top: Value,
    /// The digests of the stored layers.
    pub layers: Vec<String>,
}

impl Layout {
    pub fn of(layers: &[Vec<u8>]) -> Self {
        Self::with(layers, |_| {})
    }

    pub fn with(layers: &[Vec<u8>], adjust_config: impl FnOnce(&mut Value)) -> Self {
        let mut layout = Self::default();
        let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
        let mut config = json!({"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": diff_ids}});
        adjust_config(&mut config);
        let config = layout.add("application/vnd.oci.image.config.v1+json", config.to_string().into());
        let layers: Vec<_> = layers
            .iter()
            .map(|it| layout.add("application/vnd.oci.image.layer.v1.tar+gzip", gzip(it)))
            .collect();
        layout.layers = layers.iter().map(|layer| layer["digest"].as_str().unwrap().into()).collect();
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        layout.top = layout.add(MANIFEST, manifest.to_string().into());
        layout
    }

    /// One index over images, each with its architecture.
    pub fn index(images: Vec<(&str, Self)>) -> Self {
        let (mut layout, mut manifests) = (Self::default(), Vec::new());
        for (architecture, mut image) in images {
            image.top["platform"] = json!({"os": "linux", "architecture": architecture});
            manifests.push(image.top);
            layout.blobs.extend(image.blobs);
        }
        let kind = "application/vnd.oci.image.index.v1+json";
        layout.top = layout.add(
            kind,
            json!({"schemaVersion": 2, "mediaType": kind, "manifests": manifests}).to_string().into(),
        );
        layout
    }

    pub fn top_digest(&self) -> &str {
        self.top["digest"].as_str().unwrap()
    }

    pub fn layer(&mut self, index: usize) -> &mut Vec<u8> {
        self.blobs.get_mut(&self.layers[index]).unwrap()
    }

    /// Gives its name as a source.
    pub fn save(&self, scene: &Scene) -> String {
        for (digest, bytes) in &self.blobs {
            scene.write(&format!("layout/blobs/{}", digest.replace(':', "/")), bytes);
        }
        let mut top = self.top.clone();
        top["annotations"] = json!({"org.opencontainers.image.ref.name": "v1"});
        scene.write("layout/index.json", json!({"schemaVersion": 2, "manifests": [top]}).to_string());
        scene.write("layout/oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
        format!("oci:{}:v1", scene.text("layout"))
    }

    fn add(&mut self, kind: &str, bytes: Vec<u8>) -> Value {
        let descriptor = json!({"mediaType": kind, "digest": digest(&bytes), "size": bytes.len()});
        self.blobs.insert(digest(&bytes), bytes);
        descriptor
    }
}

/// An image whose `/greeting` has these words.
pub fn greeting(words: &str) -> Layout {
    Layout::of(&[super::tar::tar().file("greeting", words).end()])
}

pub fn digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    hash.as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
