fn main() -> std::process::ExitCode {
    weirgate::main(weirgate::registry())
}
