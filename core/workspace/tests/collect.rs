//! What only a guest that has replaced its agent can send.

use cloche_protocol::files::{Now, Touched};
use cloche_protocol::frame::encode;
use cloche_workspace::OwnFiles;
use cloche_workspace::review::Review;

#[test]
fn the_head_of_a_change_is_bounded() {
    let [home, work] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    // SAFETY: this is the program's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("CLOCHE_HOME", home.path().join("data")) };
    let review = Review::new(work.path(), &[], None, &OwnFiles::default(), &[]).unwrap();
    let copy = review.copy((1000, 1000)).unwrap();
    let head = |length| encode(&Some(Touched { path: vec![b'a'; length].into(), now: Now::Folder })).to_vec();
    let collect = |size: usize| {
        let overhead = head(size).len() - size - 4;
        let stream = [head(size - overhead), encode(&None::<Touched>).to_vec()].concat();
        review.collect(&copy, &[], &mut &stream[..]).map(drop)
    };
    collect(16 << 10).unwrap();
    for size in [(16 << 10) + 1, 60 << 20] {
        let refusal = collect(size).unwrap_err().to_string();
        assert!(refusal.contains("16384"), "{refusal}");
    }
}
