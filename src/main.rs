fn main() -> std::process::ExitCode {
    lltm::unstable::cli::main()
}
