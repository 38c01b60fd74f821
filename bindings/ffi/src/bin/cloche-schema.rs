//! Prints the schema that the SDKs are generated from.

fn main() {
    println!("{:#}", cloche_ffi::schema());
}
