//! Calls the stage's handlers for the runtime. It is public only for the `stage!` macro.
//!
//! Stages of one group call each other directly, so the runtime may enter this stage again during a
//! send. A handler holds `&mut self`, so such an event is deferred until that handler returns. Only
//! messages and opens can come that way: the runtime starts all other events from its own loop.

pub use crate::sys::RawMessage;

use crate::sys::RawWebSocketMessage;
use crate::{
    Connection, Direction, Kind, Message, Request, Response, Result, Stage, WebSocketMessage, http,
    sys,
};
use std::any::{TypeId, type_name};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::panic::PanicHookInfo;

/// What is left to do when the running handler returns.
enum Deferred {
    /// Handle a copy of a packet or a datagram.
    Message(RawMessage, Vec<u8>),
    /// Handle a copy of a WebSocket's message.
    WebSocket(RawWebSocketMessage, Vec<u8>),
    /// Resume a stream. Its message waits in the runtime's queue, so backpressure still works.
    Resume(Connection, Direction),
    /// Run `on_open` for a connection that is held meanwhile.
    Open(Connection),
}

thread_local! {
    /// The stage, which is taken out while one of its handlers runs.
    static STAGE: Cell<Option<&'static mut dyn Stage>> = const { Cell::new(None) };
    static DEFERRED: RefCell<VecDeque<Deferred>> = const { RefCell::new(VecDeque::new()) };
    /// The connection whose `on_open` is running, and whether that has called `hold_open`.
    static OPENING: Cell<Option<Connection>> = const { Cell::new(None) };
    static IS_HELD: Cell<bool> = const { Cell::new(false) };
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
    static STAGE_TYPE: Cell<Option<TypeId>> = const { Cell::new(None) };
    /// The connection that an error from the running handler resets.
    static SERVED: Cell<Option<Connection>> = const { Cell::new(None) };
    static PENDING_CALLBACKS: Cell<usize> = const { Cell::new(0) };
}

pub fn init<S: Stage>() {
    std::panic::set_hook(Box::new(crash_on_panic));
    sys::rt_enable_exit_delay();
    STAGE_TYPE.set(Some(TypeId::of::<S>()));
    match S::init() {
        Ok(stage) => finish(Box::leak(Box::new(stage))),
        Err(error) => {
            log_error("init", &*error);
            sys::platform_abort()
        }
    }
}

pub fn on_settings() {
    run("on_settings", |stage| stage.on_settings());
}

pub fn on_start() {
    run("on_start", |stage| stage.on_start());
}

pub fn on_timer() {
    run("on_timer", |stage| stage.on_timer());
}

pub fn on_drain(conn: u32) {
    run("on_drain", |stage| {
        http::continue_body(Connection(conn))?;
        stage.on_drain(Connection(conn))
    });
}

pub fn on_end(conn: u32, direction: Direction) {
    run("on_end", |stage| stage.on_end(Connection(conn), direction));
}

pub fn on_close(conn: u32) {
    http::forget_body(Connection(conn));
    run("on_close", |stage| stage.on_close(Connection(conn)));
}

pub fn on_open(conn: u32) {
    let Some(stage) = STAGE.take() else {
        defer(Deferred::Open(Connection(conn)));
        return sys::fwp_hold_open();
    };
    let is_held = handle_open(stage, Connection(conn));
    finish(stage);
    if is_held {
        sys::fwp_hold_open();
    }
}

/// Handles a message that travels in either direction.
///
/// # Safety
/// `raw` must be a message from the runtime, whose bytes nothing else uses during this call.
pub unsafe fn on_message(raw: &RawMessage) {
    let data = match raw.len {
        0 => &mut [], // an empty message's pointer may be null
        // SAFETY: the caller's promise.
        len => unsafe { std::slice::from_raw_parts_mut(raw.data, len) },
    };
    let message = Message::new(*raw, data);
    if let Some(stage) = STAGE.take() {
        handle_message(stage, message);
        finish(stage);
    } else if message.is_on_stream() {
        let resume = Deferred::Resume(message.connection(), message.direction());
        // `keep` fails only if the stream is closed or reset, when the message is of no use.
        if message.keep().is_ok() {
            defer(resume);
        }
    } else {
        defer(Deferred::Message(*raw, message.data().to_vec()));
    }
}

/// The handler of every WebSocket that the stage accepts.
///
/// # Safety
/// `raw` must be a message from the runtime, whose bytes nothing changes during this call.
pub(crate) unsafe extern "C" fn on_websocket(raw: &RawWebSocketMessage) {
    // SAFETY: the caller's promise. The runtime's pointer is never null.
    let data = unsafe { std::slice::from_raw_parts(raw.data, raw.len) };
    if let Some(stage) = STAGE.take() {
        handle_websocket(stage, raw, data);
        finish(stage);
    } else {
        defer(Deferred::WebSocket(*raw, data.to_vec()));
    }
}

pub(crate) fn on_response(response: Response) {
    let connection = response.connection();
    run("on_response", |stage| serve(connection, || stage.on_response(response)));
}

/// A closure that waits for the runtime to call back, and the connection that it was made for.
pub(crate) struct Callback<F>(F, Option<Connection>);

impl<F> Callback<F> {
    /// Has `start` give the runtime a context that holds the closure, and returns its result.
    pub(crate) fn start(closure: F, start: impl FnOnce(*mut c_void) -> c_int) -> c_int {
        let callback = Box::into_raw(Box::new(Self(closure, SERVED.get())));
        let result = start(callback.cast());
        if result == 0 {
            PENDING_CALLBACKS.set(PENDING_CALLBACKS.get() + 1);
        } else {
            // SAFETY: the runtime will not call back, so the box is still this function's.
            drop(unsafe { Box::from_raw(callback) });
        }
        result
    }

    /// Has `call` run the closure, as a handler.
    ///
    /// # Safety
    /// `context` must come from a successful `start` of this type, and is used up.
    pub(crate) unsafe fn run<S: Stage>(
        context: *mut c_void,
        name: &str,
        call: impl FnOnce(F, &mut S) -> Result,
    ) {
        // SAFETY: the caller's promise.
        let Self(closure, connection) = *unsafe { Box::from_raw(context.cast::<Self>()) };
        PENDING_CALLBACKS.set(PENDING_CALLBACKS.get() - 1);
        run(name, |stage| serve(connection, || call(closure, downcast(stage))));
    }
}

/// The stage from `STAGE`, as its own type.
pub(crate) fn downcast<S: Stage>(stage: &mut dyn Stage) -> &mut S {
    let is_stage = STAGE_TYPE.get() == Some(TypeId::of::<S>());
    assert!(is_stage, "a closure takes {}, which is not the type in `stage!`", type_name::<S>());
    // SAFETY: `init` made the stage, of the type that it noted.
    unsafe { &mut *std::ptr::from_mut(stage).cast() }
}

/// Runs a handler for `connection`, which is reset if the handler fails.
pub(crate) fn serve(connection: Option<Connection>, handler: impl FnOnce() -> Result) -> Result {
    SERVED.set(connection);
    let result = handler();
    SERVED.set(None);
    // The reset fails only if the connection has gone already.
    result.inspect_err(|_| _ = connection.map(Connection::abort))
}

/// Runs a handler that the runtime never starts during a send.
pub(crate) fn run(name: &str, handler: impl FnOnce(&mut dyn Stage) -> Result) {
    let stage = STAGE.take().expect("no other handler is running");
    if let Err(error) = handler(stage) {
        log_error(name, &*error);
    }
    finish(stage);
}

/// Returns whether the stage holds the connection.
fn handle_open(stage: &mut dyn Stage, connection: Connection) -> bool {
    OPENING.set(Some(connection));
    if let Err(error) = stage.on_open(connection) {
        log_error("on_open", &*error);
    }
    OPENING.set(None);
    IS_HELD.take()
}

fn handle_message(stage: &mut dyn Stage, message: Message) {
    let stream = message.is_on_stream().then(|| message.connection());
    let (name, result) = match (message.direction(), message.kind()) {
        (Direction::Reply, _) => ("on_reply", serve(stream, || stage.on_reply(message))),
        (_, Kind::Request) => {
            ("on_request", serve(stream, || stage.on_request(Request::new(message))))
        }
        _ => ("on_message", serve(stream, || stage.on_message(message))),
    };
    if let Err(error) = result {
        log_error(name, &*error);
    }
}

fn handle_websocket(stage: &mut dyn Stage, raw: &RawWebSocketMessage, data: &[u8]) {
    let message = WebSocketMessage::new(raw, data);
    if let Err(error) = serve(Some(Connection(raw.conn)), || stage.on_websocket(message)) {
        log_error("on_websocket", &*error);
    }
}

/// Queues an event. If another stage calls `fwp_exit` meanwhile, the instance ends only after
/// `finish` has handled the event, so that a last reply is not lost here.
fn defer(event: Deferred) {
    sys::rt_delay_exit();
    DEFERRED.with_borrow_mut(|events| events.push_back(event));
}

/// Follows every handler: does the deferred work, puts the stage back, and exits if that is due.
fn finish(stage: &'static mut dyn Stage) {
    // A call here fails only if its connection has gone, which leaves nothing to do.
    while let Some(event) = DEFERRED.with_borrow_mut(VecDeque::pop_front) {
        match event {
            Deferred::Message(raw, mut data) => handle_message(stage, Message::new(raw, &mut data)),
            Deferred::WebSocket(raw, data) => handle_websocket(stage, &raw, &data),
            Deferred::Resume(connection, direction) => _ = connection.resume(direction),
            Deferred::Open(connection) => {
                if !handle_open(stage, connection) {
                    _ = connection.open(&[]);
                }
            }
        }
    }
    STAGE.set(Some(stage));
    let has_another_stage_exited = sys::rt_end_exit_delay();
    let is_done = || PENDING_CALLBACKS.get() == 0 && !http::has_unsent_bodies();
    if has_another_stage_exited || (IS_EXITING.get() && is_done()) {
        // SAFETY: this jumps out of the stage's frames, which have nothing left to drop.
        unsafe { sys::fwp_exit() }
    }
}

/// Leaves a stream paused, now that the stage itself has paused it.
pub(crate) fn cancel_resume(connection: Connection, direction: Direction) {
    DEFERRED.with_borrow_mut(|events| {
        events.retain(|event| {
            !matches!(*event, Deferred::Resume(of, way) if (of, way) == (connection, direction))
        })
    });
}

#[track_caller]
pub(crate) fn hold_open(connection: Connection) {
    assert!(OPENING.get() == Some(connection), "hold_open works only in the connection's on_open");
    IS_HELD.set(true);
}

pub(crate) fn request_exit() {
    IS_EXITING.set(true);
}

fn log(text: &str) {
    for line in text.lines() {
        // SAFETY: the pointer and the length are a string's, which is only read.
        unsafe { sys::rt_log(line.as_ptr(), line.len()) }
    }
}

pub(crate) fn log_error(handler: &str, error: &dyn std::error::Error) {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let causes: Vec<_> = causes.map(ToString::to_string).collect();
    log(&format!("{handler} failed: {}", causes.join(": ")));
}

/// Takes the place of std's hook, whose backtrace would need files. The host adds its own.
fn crash_on_panic(info: &PanicHookInfo) {
    log(&info.to_string().replacen(":\n", ": ", 1));
    sys::platform_abort()
}
