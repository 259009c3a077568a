//! The `einstream` command.

fn main() -> std::process::ExitCode {
    einstream_cli::main(std::env::args_os()).into()
}
