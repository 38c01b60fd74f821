//! Images, change sets and volumes, from the command line.

mod images;
mod review;
