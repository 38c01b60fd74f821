//! Random layers, against a naive model of the OCI rules.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::Scene;
use crate::support::layout::digest;
use crate::support::listing::of_disk;
use crate::support::tar::tar;

type Path = Vec<&'static str>;

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Folder(u32),
    File(u8),
    Symlink(bool, Path),
    HardLink(Path),
    Whiteout,
    Opaque,
}

/// Each path's content, which inode it is, and the last layer that touched it.
#[derive(Default)]
struct Model(BTreeMap<Path, (Step, usize, usize)>);

impl Model {
    fn follow(&self, mut at: Path, ahead: &[&'static str], links: &mut usize) -> Option<Path> {
        for name in ahead {
            match *name {
                ".." => drop(at.pop()),
                _ => at.push(name),
            }
            if let Some((Step::Symlink(is_absolute, target), ..)) = self.0.get(&at) {
                *links = links.checked_sub(1)?;
                at.truncate(if *is_absolute { 0 } else { at.len() - 1 });
                at = self.follow(at, target, links)?;
            }
        }
        Some(at)
    }

    fn place(&self, path: &Path) -> Option<Path> {
        let (name, folder) = path.split_last()?;
        Some([self.follow(Path::new(), folder, &mut 40)?, vec![name]].concat())
    }

    /// `None`, with nothing changed, if the step is not valid here.
    fn apply(&mut self, path: &Path, step: &Step, inode: usize, layer: usize) -> Option<()> {
        let place =
            if *step == Step::Opaque { self.follow(Path::new(), path, &mut 40)? } else { self.place(path)? };
        let is_folder = |step: &Step| matches!(step, Step::Folder(_));
        let (content, inode) = match step {
            Step::Whiteout | Step::Opaque => {
                let is_hidden =
                    |path: &Path| path.starts_with(&place) && (*step == Step::Whiteout || *path != place);
                self.0.retain(|path, (.., touched)| *touched == layer || !is_hidden(path));
                return Some(());
            }
            Step::HardLink(original) => {
                let (content, inode, _) =
                    self.0.get(&self.place(original)?).filter(|it| !is_folder(&it.0))?;
                (content.clone(), *inode)
            }
            _ => (step.clone(), inode),
        };
        let parents = || (1..place.len()).map(|length| place[..length].to_vec());
        parents().all(|parent| self.0.get(&parent).is_none_or(|it| is_folder(&it.0))).then_some(())?;
        parents().for_each(|parent| self.0.entry(parent).or_insert((Step::Folder(0o755), 0, 0)).2 = layer);
        self.0.retain(|path, _| is_folder(&content) || !path.starts_with(&place));
        self.0.insert(place, (content, inode, layer));
        Some(())
    }
}

fn text(is_absolute: bool, path: &Path) -> String {
    format!("{}{}", if is_absolute { "/" } else { "" }, path.join("/"))
}

fn steps() -> impl Strategy<Value = (Path, Step)> {
    let path = |names: &'static [&'static str]| prop::collection::vec(prop::sample::select(names), 1..4);
    let step = prop_oneof![
        (0..0o7777u32).prop_map(Step::Folder),
        any::<u8>().prop_map(Step::File),
        (any::<bool>(), path(&["a", "b", "-", ".."]))
            .prop_map(|(is_absolute, to)| Step::Symlink(is_absolute, to)),
        path(&["a", "b", "-"]).prop_map(Step::HardLink),
        prop::sample::select(&[Step::Whiteout, Step::Opaque][..]),
    ];
    (path(&["a", "b", "-"]), step)
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn layers_merge_as_the_model_says(layers in prop::collection::vec(prop::collection::vec(steps(), 0..25), 1..5)) {
        check(&layers);
    }
}

fn check(layers: &[Vec<(Path, Step)>]) {
    let (mut model, mut archives, mut inodes) = (Model::default(), Vec::new(), 1..);
    for (layer, steps) in layers.iter().enumerate() {
        let valid = steps
            .iter()
            .filter(|(path, step)| model.apply(path, step, inodes.next().unwrap(), layer).is_some());
        let archive = valid.fold(tar(), |tar, (path, step)| {
            let name = text(true, path);
            match step {
                Step::Folder(mode) => tar.folder(&name, *mode),
                Step::File(byte) => tar.file(&name, [*byte]),
                Step::Symlink(is_absolute, target) => tar.symlink(&name, &text(*is_absolute, target)),
                Step::HardLink(original) => tar.hard_link(&name, &text(false, original)),
                Step::Whiteout => {
                    tar.file(&format!("{}.wh.{}", &name[..name.len() - 1], &name[name.len() - 1..]), "")
                }
                Step::Opaque => tar.file(&format!("{name}/.wh..wh..opq"), ""),
            }
        });
        archives.push(archive.end());
    }
    let scene = Scene::new();
    let listing = of_disk(&scene.layers(&archives).unwrap().disk());
    let found: BTreeMap<_, _> =
        listing.into_iter().skip(1).map(|(name, it)| (name, (it.mode, it.content, it.links.1))).collect();
    let expected = model.0.iter().map(|(path, (content, inode, _))| {
        let links = model.0.values().filter(|other| other.1 == *inode).count() as u64;
        let seen = match content {
            Step::Folder(mode) => (0o40000 | mode, "0".into(), 0),
            Step::File(byte) => (0o100644, digest(&[*byte]), links),
            Step::Symlink(is_absolute, target) => {
                (0o120777, digest(text(*is_absolute, target).as_bytes()), links)
            }
            _ => unreachable!(),
        };
        (text(false, path), seen)
    });
    assert_eq!(found, expected.collect());
}
