//! The `einstream` command.

fn main() -> std::process::ExitCode {
    let python = if cfg!(windows) { "python" } else { "python3" };
    einstream_cli::main(std::env::args_os(), python.as_ref()).into()
}
