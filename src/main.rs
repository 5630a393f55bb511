fn main() -> std::process::ExitCode {
    saltern::main()
}
