//! `cloche image`, `cloche volume` and `cloche prune`.

use std::io::IsTerminal;
use std::sync::{Arc, Mutex, PoisonError};

use cloche::{Images, Progress, Result, Volumes};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::arguments::{Image, Volume};
use crate::report;

/// Shows each step of a pull: as a bar on a terminal, else as one line.
#[derive(Clone, Default)]
pub struct Steps(Arc<Mutex<Option<(String, ProgressBar)>>>);

pub fn image(arguments: Image) -> Result<()> {
    let steps = Steps::default();
    let images = Images::default().on_progress(steps.observer());
    let id = match arguments {
        Image::Pull { reference, upstream_ca, proxy } => proxy
            .iter()
            .fold(upstream_ca.iter().fold(images, Images::upstream_ca), Images::proxy)
            .pull(&reference),
        Image::Import { source, name } => images.import(&source, name.as_deref()),
        Image::Rm { names } => return names.iter().try_for_each(|name| images.remove(name)),
        Image::Ls { json: true } => return report::json(&images.list()?),
        Image::Ls { json: false } => {
            let row = |image: cloche::ImageInfo| {
                let id = image.id.trim_start_matches("sha256:").chars().take(12).collect();
                vec![image.name.unwrap_or("-".into()), id, HumanBytes(image.size).to_string(), image.created]
            };
            return report::table(images.list()?.into_iter().map(row).collect());
        }
    };
    steps.finish();
    report::data(&(id? + "\n"))
}

pub fn volume(arguments: Volume) -> Result<()> {
    let volumes = Volumes::open()?;
    match arguments {
        Volume::Create { name } => volumes.create(&name),
        Volume::Ls { json: true } => report::json(&volumes.list()?),
        Volume::Ls { json: false } => report::table(
            volumes
                .list()?
                .into_iter()
                .map(|volume| vec![volume.name, HumanBytes(volume.size).to_string()])
                .collect(),
        ),
        Volume::Rm { names } => names.iter().try_for_each(|name| volumes.remove(name)),
    }
}

pub fn prune() -> Result<()> {
    let freed = cloche::Sandboxes::prune()?
        + cloche::Snapshots::prune()?
        + Images::default().prune()?
        + cloche::ChangeSets::open()?.prune()?;
    report::say(format_args!("freed {}", HumanBytes(freed)));
    Ok(())
}

impl Steps {
    pub fn observer(&self) -> impl Fn(Progress) + Send + Sync + use<> {
        let steps = self.clone();
        move |Progress { step, done, total }| {
            let mut current = steps.0.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some((_, bar)) = current.take_if(|(shown, _)| *shown != step) {
                bar.finish_and_clear();
            }
            let (_, bar) = current.get_or_insert_with(|| (step.clone(), start(step, total)));
            bar.set_position(done);
        }
    }

    pub fn finish(&self) {
        if let Some((_, bar)) = self.0.lock().unwrap_or_else(PoisonError::into_inner).take() {
            bar.finish_and_clear();
        }
    }
}

fn start(step: String, total: Option<u64>) -> ProgressBar {
    let style =
        ProgressStyle::with_template("cloche: {msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}");
    match (total.filter(|_| std::io::stderr().is_terminal()), style) {
        (Some(total), Ok(style)) => ProgressBar::new(total).with_style(style).with_message(step),
        _ => {
            report::say(step);
            ProgressBar::hidden()
        }
    }
}
