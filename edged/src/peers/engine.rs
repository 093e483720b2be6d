//! The `peers` thread's loop. The thread holds the engine's lock except while it waits for events, so
//! control threads can change the engine between two rounds.

use super::sockets::{Sockets, WAKER_TOKEN};
use super::switchboard::Switchboard;
use super::tls::Settings;
use crate::datapath::context::peer_port::PeerQueues;
use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};
use pool::clock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

const TICK_NS: u64 = 250_000_000;
const EVENTS_PER_ROUND: usize = 64;

pub struct Engine {
    pub settings: Settings,
    pub sockets: Sockets,
    pub board: Switchboard,
    /// For a reload. A paused thread touches no socket, pipe or queue.
    pub is_paused: bool,
}

pub struct Shared {
    engine: Mutex<Engine>,
    /// Taken before `engine`, so that a busy thread cannot take that again ahead of a waiting one.
    turnstile: Mutex<()>,
    resumed: Condvar,
    epoll: Arc<Epoll>,
    queues: Arc<PeerQueues>,
    /// A table, the lease or the chains have changed, so waiting calls are to be tried again.
    has_changed: AtomicBool,
}

impl Shared {
    pub fn new(engine: Engine, epoll: Arc<Epoll>) -> Self {
        Self {
            queues: engine.board.workers.queues.clone(),
            engine: Mutex::new(engine),
            turnstile: Mutex::default(),
            resumed: Condvar::new(),
            epoll,
            has_changed: AtomicBool::new(false),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        let _turn = self.turnstile.lock().unwrap_or_else(PoisonError::into_inner);
        let mut engine = self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        engine.board.now_ns = clock::now_ns();
        engine
    }

    /// Changes the engine, and has the thread act on that.
    pub fn change<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let result = change(&mut self.lock());
        self.resumed.notify_one();
        self.queues.wake();
        result
    }

    pub fn announce_change(&self) {
        self.has_changed.store(true, SeqCst);
        self.queues.wake();
    }

    pub fn run_forever(&self) {
        let mut events = [EpollEvent::empty(); EVENTS_PER_ROUND];
        let (mut count, mut next_tick_ns) = (0, 0);
        loop {
            let mut engine = self.lock();
            if engine.is_paused {
                drop(self.resumed.wait(engine));
                count = 0;
                continue;
            }
            let Engine { sockets, board, .. } = &mut *engine;
            for event in events[..count].iter().filter(|event| event.data() != WAKER_TOKEN) {
                sockets.on_event(event, board);
            }
            if self.has_changed.swap(false, SeqCst) {
                board.retry_all_calls();
            }
            // After a pause, silence is judged only once the sockets have been read.
            let has_polled = count > 0 || board.now_ns < next_tick_ns + TICK_NS;
            if board.now_ns >= next_tick_ns {
                next_tick_ns = board.now_ns + TICK_NS;
                if has_polled {
                    sockets.tick(board);
                    board.tick();
                }
            }
            board.run();
            sockets.flush(board);

            // Either a worker sees that this thread is asleep, or this thread sees the worker's work.
            self.queues.is_asleep.store(true, SeqCst);
            fence(SeqCst);
            let timeout = time_to_wait(board, next_tick_ns);
            drop(engine);
            count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            self.queues.is_asleep.store(false, SeqCst);
        }
    }
}

fn time_to_wait(board: &mut Switchboard, next_tick_ns: u64) -> EpollTimeout {
    if board.has_work() {
        return EpollTimeout::ZERO;
    }
    let dials = board.links.iter().filter_map(|link| link.dial_time_ns(board.now_ns));
    let retry = board.waiting.first().map(|&(due_ns, _)| due_ns);
    let due_ns = dials.chain(retry).fold(next_tick_ns, u64::min);
    EpollTimeout::from(due_ns.saturating_sub(board.now_ns).div_ceil(1_000_000) as u16)
}
