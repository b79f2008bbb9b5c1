#[test]
fn from_outside() {}

#[test]
fn aborts() {
    std::process::abort();
}
