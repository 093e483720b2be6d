//! What the host can tell of the exchange on a TCP connection without parsing its data. A host that
//! is stopping uses this to tell a request in flight from an idle connection.

use crate::wire::ip::Ip;
use crate::wire::tcp::{self, Tcp};
use bytemuck::{Pod, Zeroable};

/// A client whose window is at most its largest divided by this is behind with its reading.
const SMALL_WINDOW_DIVISOR: u16 = 8;

/// An end of a connection. The *peer* is the client or the backend.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Speaker {
    #[default]
    Nobody,
    Peer,
    Guest,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// Who sent data last.
    pub last_speaker: Speaker,
    /// When that was, or else when the connection opened.
    pub last_data_ns: u64,
    /// The requests that the `http` stage has begun on the connection, and has not finished.
    pub open_requests: u16,
    pub has_had_request: bool,
    /// The rest is known only if the guest does the connection's TCP.
    client: Option<ClientState>,
}

/// What a client's segments have said.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct ClientState {
    /// The highest sequence number that it has sent, and that it has acknowledged.
    next: u32,
    acknowledged: u32,
    /// These two are unscaled, as they are on the wire.
    window: u16,
    largest_window: u16,
}

/// An `Activity` as it is in an instance image.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SavedActivity {
    pub last_data_ns: u64,
    client: ClientState,
    open_requests: u16,
    last_speaker: u8,
    has_had_request: u8,
    has_client: u8,
    unused: [u8; 7],
}

impl From<Activity> for SavedActivity {
    fn from(activity: Activity) -> Self {
        Self {
            last_data_ns: activity.last_data_ns,
            client: activity.client.unwrap_or(Zeroable::zeroed()),
            open_requests: activity.open_requests,
            last_speaker: activity.last_speaker as u8,
            has_had_request: activity.has_had_request.into(),
            has_client: activity.client.is_some().into(),
            unused: [0; 7],
        }
    }
}

impl From<SavedActivity> for Activity {
    fn from(saved: SavedActivity) -> Self {
        let speakers = [Speaker::Nobody, Speaker::Peer, Speaker::Guest];
        Self {
            last_speaker: speakers
                .get(usize::from(saved.last_speaker))
                .copied()
                .unwrap_or_default(),
            last_data_ns: saved.last_data_ns,
            open_requests: saved.open_requests,
            has_had_request: saved.has_had_request != 0,
            client: (saved.has_client != 0).then_some(saved.client),
        }
    }
}

/// Compares sequence numbers modulo 2^32.
fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other) as i32 > 0
}

impl Activity {
    pub fn note_data(&mut self, speaker: Speaker, now_ns: u64) {
        self.last_speaker = speaker;
        self.last_data_ns = now_ns;
    }

    /// Follows a client's IP packet, on a connection whose TCP the guest does.
    pub fn note_packet(&mut self, packet: &[u8], now_ns: u64) {
        if let Ok(segment) = Ip::parse(packet).and_then(|(ip, _)| Tcp::parse(ip.payload))
            && segment.flags & (tcp::SYN | tcp::ACK | tcp::RST) == tcp::ACK
        {
            self.note_segment(&segment, now_ns);
        }
    }

    fn note_segment(&mut self, segment: &Tcp, now_ns: u64) {
        let &Tcp { next, acknowledged, window, has_data, .. } = segment;
        let is_first = self.client.is_none();
        let client = self.client.get_or_insert(ClientState {
            next,
            acknowledged,
            window,
            largest_window: 0,
        });
        if !is_after(client.acknowledged, acknowledged) {
            client.acknowledged = acknowledged;
            client.window = window;
            client.largest_window = client.largest_window.max(window);
        }
        // A retransmission or a keep-alive probe says nothing new.
        if is_first || is_after(next, client.next) {
            client.next = next;
            if has_data {
                self.note_data(Speaker::Peer, now_ns);
            }
        }
    }

    /// Whether a guest that has sent up to this sequence number may have more to deliver: the client
    /// has yet to acknowledge some of it, or has nearly closed its window.
    pub fn is_backed_up(&self, sent: u32) -> bool {
        self.client.is_some_and(|client| {
            is_after(sent, client.acknowledged)
                || client.window <= client.largest_window / SMALL_WINDOW_DIVISOR
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(next: u32, has_data: bool, acknowledged: u32, window: u16) -> Tcp {
        Tcp { source: 1, destination: 2, flags: tcp::ACK, next, acknowledged, window, has_data }
    }

    #[test]
    fn old_segments_change_nothing_wherever_the_numbers_wrap() {
        for start in [0, 1 << 31, u32::MAX - 5] {
            let at = |offset| start.wrapping_add(offset);
            let mut activity = Activity::default();
            activity.note_segment(&segment(at(0), false, at(0), 500), 1);
            assert_eq!(activity.last_speaker, Speaker::Nobody);
            let request = segment(at(10), true, at(0), 500);
            activity.note_segment(&request, 2);
            assert_eq!(activity.last_speaker, Speaker::Peer);

            activity.note_data(Speaker::Guest, 3);
            assert!(activity.is_backed_up(at(20)));
            activity.note_segment(&segment(at(10), false, at(20), 0), 4);
            assert!(activity.is_backed_up(at(20)));
            activity.note_segment(&segment(at(10), false, at(20), 400), 5);
            activity.note_segment(&request, 6);
            assert!(!activity.is_backed_up(at(20)));
            assert_eq!((activity.last_speaker, activity.last_data_ns), (Speaker::Guest, 3));
        }
    }
}
