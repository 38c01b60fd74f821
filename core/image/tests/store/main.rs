//! The image store, against real registries, proxies and image tools.

mod cache;
mod hostile;
mod layers;
mod logins;
mod merging;
mod pull;
mod sources;
mod support;
mod transfer;
