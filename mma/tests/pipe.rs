//! Pipes: nothing is lost or reordered between threads, no wake-up is missed, and nothing of one
//! use is left for the next.

use mma::Doorbell;
use mma::pipe::{Broken, End, Pipes, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn pipes(capacity: usize) -> (Pipes, Arc<[Doorbell]>) {
    let doorbells: Arc<[_]> = (0..2).map(|_| Doorbell::new(5000, Box::new(|| ()))).collect();
    (Pipes::new(capacity, doorbells.clone()).expect("address space"), doorbells)
}

fn await_ring(doorbell: &Doorbell, number: u32) {
    let start = Instant::now();
    while !doorbell.has_rung() {
        assert!(start.elapsed() < Duration::from_secs(30), "a wake-up was missed");
        std::thread::yield_now();
    }
    doorbell.answer(|rung| assert_eq!(rung, number));
}

#[test]
fn a_stream_crosses_between_threads_whole() {
    let (mut pipes, doorbells) = pipes(1);
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sent = vec![0; 1 << 20];
        random.fill(&mut sent);
        let (mut writer, mut reader) = pipes.open().unwrap();
        writer.listen(0, 4999);
        reader.listen(1, 64);
        let longest = 10 << (2 * seed);
        std::thread::scope(|scope| {
            let (mut rest, doorbell, mut sizes) = (&sent[..], &doorbells[0], random.fork());
            scope.spawn(move || {
                while !rest.is_empty() {
                    let len = sizes.usize(1..longest).min(rest.len());
                    let written = writer.write(&rest[..len]).unwrap();
                    rest = &rest[written..];
                    if written < len {
                        await_ring(doorbell, 4999);
                    }
                    writer.trim();
                }
                writer.shut_down();
            });
            let (mut received, mut buffer) = (Vec::new(), vec![0; longest]);
            loop {
                match reader.read(&mut buffer[..random.usize(1..longest)]) {
                    Read::Data(len) => received.extend_from_slice(&buffer[..len]),
                    Read::Empty => await_ring(&doorbells[1], 64),
                    Read::Ended => break,
                    Read::Reset => panic!("the pipe was reset"),
                }
            }
            assert!(received == sent);
        });
    }
}

#[test]
fn a_dropped_end_resets_the_pipe_and_leaves_nothing_for_its_next_use() {
    let (mut pipes, doorbells) = pipes(1);
    let buffer = &mut [0; 8];
    for _ in 0..2 {
        let (mut near, far) = pipes.open().unwrap();
        assert!(pipes.open().is_none());
        // SAFETY: the raw form is used once.
        let mut far = unsafe { End::from_raw(std::mem::ManuallyDrop::new(far).as_raw()) };
        assert_eq!((near.read(buffer), far.read(buffer)), (Read::Empty, Read::Empty));
        near.listen(0, 7);
        assert_eq!(near.write(&vec![1; 1 << 17]), Ok(1 << 16));
        assert_eq!(near.trim(), 60 << 10);
        assert_eq!(far.write(b"bye"), Ok(3));
        await_ring(&doorbells[0], 7);
        drop(far);
        await_ring(&doorbells[0], 7);
        assert_eq!((near.read(buffer), near.read(buffer)), (Read::Data(3), Read::Reset));
        assert_eq!(near.write(b"late"), Err(Broken));
    }
}
