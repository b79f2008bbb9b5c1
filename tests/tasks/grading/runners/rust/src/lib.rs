#[cfg(test)]
mod tests {
    #[test]
    fn adds() {}

    #[test]
    fn fails() {
        panic!("\x1b[31m<red> ]]> \0");
    }

    #[test]
    #[ignore]
    fn skips() {}

    #[test]
    fn flaky() {
        assert!(std::fs::create_dir("tried").is_err());
    }
}
