//! The user's images, volumes and stored secrets.

use cloche::{Images, Result, SecretStore, Volumes};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandbox::Named;
use crate::call::{Call, blocking};
use crate::wire::{Hidden, Nothing, Path};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pull {
    reference: String,
    /// Files of CAs to trust too.
    upstream_ca: Option<Vec<Path>>,
    /// The company proxy's URL, or `none`.
    proxy: Option<Hidden>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    source: Path,
    /// The name to store it under.
    name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSecret {
    name: String,
    value: Hidden,
    /// Uses an owner-only file even where there is a keychain.
    in_file: Option<bool>,
}

/// A stored image, under one of its names.
#[derive(JsonSchema, Serialize)]
pub struct ImageInfo {
    id: String,
    name: Option<String>,
    /// The bytes that its disk takes.
    size: u64,
    /// When it was stored, in RFC 3339.
    created: String,
}

/// One volume.
#[derive(JsonSchema, Serialize)]
pub struct VolumeInfo {
    name: String,
    /// The bytes in its files.
    size: u64,
}

/// One entry of the store of secrets.
#[derive(JsonSchema, Serialize)]
pub struct StoredSecret {
    name: String,
    /// Absent if the entry cannot be read.
    keeper: Option<Keeper>,
}

/// What holds a stored secret's value: `keychain` or `file`.
#[derive(JsonSchema, Serialize)]
#[schemars(inline)]
pub struct Keeper(#[schemars(with = "String")] cloche::Keeper);

pub async fn pull_image(call: &mut Call, Pull { reference, upstream_ca, proxy }: Pull) -> Result<String> {
    let images = Images::default().on_progress(call.observer());
    let images = upstream_ca.into_iter().flatten().map(|path| path.0).fold(images, Images::upstream_ca);
    blocking(move || proxy.into_iter().map(|url| url.0).fold(images, Images::proxy).pull(&reference)).await
}

pub async fn import_image(call: &mut Call, Import { source, name }: Import) -> Result<String> {
    let images = Images::default().on_progress(call.observer());
    blocking(move || images.import(&source.0, name.as_deref())).await
}

pub async fn list_images(_: &mut Call, _: Nothing) -> Result<Vec<ImageInfo>> {
    let convert = |cloche::ImageInfo { id, name, size, created, .. }| ImageInfo { id, name, size, created };
    Ok(blocking(|| Images::default().list()).await?.into_iter().map(convert).collect())
}

pub async fn remove_image(_: &mut Call, Named { name }: Named) -> Result<()> {
    blocking(move || Images::default().remove(&name)).await
}

pub async fn prune_images(_: &mut Call, _: Nothing) -> Result<u64> {
    blocking(|| Images::default().prune()).await
}

pub async fn create_volume(_: &mut Call, Named { name }: Named) -> Result<()> {
    blocking(move || Volumes::open()?.create(&name)).await
}

pub async fn list_volumes(_: &mut Call, _: Nothing) -> Result<Vec<VolumeInfo>> {
    let convert =
        |cloche::VolumeInfo { name, size, .. }| VolumeInfo { name, size: size.min(i64::MAX as u64) };
    Ok(blocking(|| Volumes::open()?.list()).await?.into_iter().map(convert).collect())
}

pub async fn remove_volume(_: &mut Call, Named { name }: Named) -> Result<()> {
    blocking(move || Volumes::open()?.remove(&name)).await
}

pub async fn set_secret(_: &mut Call, SetSecret { name, value, in_file }: SetSecret) -> Result<Keeper> {
    let set = if in_file == Some(true) { SecretStore::set_in_file } else { SecretStore::set };
    blocking(move || set(&SecretStore::open()?, &name, &value.0)).await.map(Keeper)
}

pub async fn list_secrets(_: &mut Call, _: Nothing) -> Result<Vec<StoredSecret>> {
    let convert =
        |cloche::StoredSecret { name, keeper, .. }| StoredSecret { name, keeper: keeper.map(Keeper) };
    Ok(blocking(|| SecretStore::open()?.list()).await?.into_iter().map(convert).collect())
}

pub async fn remove_secret(_: &mut Call, Named { name }: Named) -> Result<()> {
    blocking(move || SecretStore::open()?.remove(&name)).await
}
