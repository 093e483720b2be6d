//! Answers each line with the number of lines so far.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

static COUNT: AtomicUsize = AtomicUsize::new(0);

async fn answer(mut stream: TcpStream) -> io::Result<()> {
    let (input, mut output) = stream.split();
    let mut lines = BufReader::new(input).lines();
    while lines.next_line().await?.is_some() {
        tokio::time::sleep(Duration::from_millis(5)).await;
        let count = tokio::task::spawn_blocking(|| COUNT.fetch_add(1, Ordering::Relaxed) + 1);
        output.write_all(format!("{}\n", count.await?).as_bytes()).await?;
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(3).enable_all().build()?.block_on(async {
        let listener = TcpListener::bind("[::]:8000").await?;
        loop {
            tokio::spawn(answer(listener.accept().await?.0));
        }
    })
}
