//! The commands by which a control thread has instances' images written, for a reload or a move.
//! Each does a bounded part of its job, and keeps its position in its argument.

use super::Worker;
use super::shards::Shards;
use crate::datapath::shard::{Choice, Filter, Shard};
use crate::image::batch::Line;
use crate::image::streams::{NONE, StreamRecord};
use bytemuck::{Zeroable, bytes_of};
use mma::pipe::End;
use pool::arena::Cursor;
use pool::clock;
use std::os::fd::RawFd;
use switch::stream::Streams;

/// The most instances that one command looks at.
const INSTANCES_PER_COMMAND: usize = 4096;
/// About the most bytes of images that one command writes.
pub const BYTES_PER_COMMAND: usize = 1 << 20;
/// About how long one command parks instances.
const PARKING_NS: u64 = 1_000_000;

/// One of a worker's instances.
#[derive(Clone, Copy, PartialEq)]
pub struct Member {
    pub slot: u32,
    pub id: u32,
}

/// The instances of one worker that are to go, and the argument of most commands here.
pub struct Party {
    pub slots: Vec<usize>,
    pub filter: Filter,
    /// `select` adds to this, within its capacity.
    pub members: Vec<Member>,
    /// Where `select` goes on: an index in `slots`, and an id.
    pub search: (usize, u32),
    /// Whether `select` holds each instance. Otherwise it leaves out those that are copied.
    pub holds: bool,
    /// How many instances `select` has left out for their sockets.
    pub with_sockets: usize,
    /// The index of the member at which the other commands go on.
    pub next: usize,
    /// What those commands have found: the members that are not at rest, or that have departed.
    pub found: Vec<Member>,
    pub patience: Patience,
    /// Whole images or streams, as far as `whole`; and then perhaps the start of one more image.
    pub out: Vec<u8>,
    pub whole: usize,
    /// How many bytes beyond its length `out` must have room for, before the next command.
    pub room_needed: usize,
    /// Where the lines of the unfinished image go on.
    pub cursor: Option<Cursor>,
    /// For `depart`: the host that takes the members' packets, and room for their pipes.
    pub peer: Option<u16>,
    pub pipes: Vec<End>,
}

/// What `Worker::settle` does about an instance that is not at rest.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    WaitForBackends,
    Wait,
    End,
}

/// The argument of `Worker::export_streams`.
pub struct StreamPage {
    /// The id of the stream at which to go on, or `None` at the end.
    pub next: Option<u32>,
    /// The worker fills these two, within their capacities.
    pub out: Vec<u8>,
    pub sockets: Vec<RawFd>,
}

/// The argument of `Worker::list_copied`: for each slot, room for `Shard::copied`.
pub type CopiedSets = Vec<(usize, Vec<u64>)>;

fn room<T>(list: &Vec<T>) -> usize {
    list.capacity() - list.len()
}

/// Appends a stream's record and state to `out`, and its pipe too if `saves_pipe`.
fn write_stream(
    (shard, id): (Option<&Shard>, u32),
    streams: &Streams,
    saves_pipe: bool,
    out: &mut Vec<u8>,
) {
    let mut record = StreamRecord { tenant: streams.account_id(id), ..Zeroable::zeroed() };
    (record.instance.slot, record.backend) = (NONE, NONE);
    if let Some((shard, owner)) = shard.zip(streams.owner(id)) {
        shard.describe_stream(owner.flow, streams, &mut record);
    }
    let start = out.len();
    let state_start = start + size_of::<StreamRecord>();
    out.resize(state_start, 0);
    streams.save(id, out);
    let pipe_start = out.len();
    if let Some(end) = streams.pipe(id).filter(|_| saves_pipe) {
        end.save(out);
    }
    record.state_size = (pipe_start - state_start) as u32;
    record.pipe_size = (out.len() - pipe_start) as u32;
    out[start..state_start].copy_from_slice(bytes_of(&record));
}

impl Party {
    pub fn has_searched_all(&self) -> bool {
        self.search.0 == self.slots.len()
    }

    pub fn has_visited_all(&self) -> bool {
        self.next == self.members.len()
    }

    /// The member at `next`, and its shard. Skips the members whose version is gone.
    fn current<'a>(&mut self, shards: &'a mut Shards) -> Option<(Member, &'a mut Shard)> {
        while shards.get(self.members.get(self.next)?.slot as usize).is_none() {
            self.next += 1;
        }
        let member = self.members[self.next];
        Some((member, shards.activate(member.slot as usize)?))
    }
}

impl Worker {
    /// Makes every instance of the party's versions count as changed.
    pub fn forget_copies(&mut self, party: &mut Party) {
        for &slot in &party.slots {
            self.shards.activate(slot).into_iter().for_each(Shard::forget_copies);
        }
    }

    pub fn list_copied(&mut self, sets: &mut CopiedSets) {
        for (slot, words) in sets {
            let copied = self.shards.get(*slot).map_or(&[][..], Shard::copied);
            words.extend(copied.iter().take(room(words)));
        }
    }

    /// Adds instances that pass the filter to `members`.
    pub fn select(&mut self, party: &mut Party) {
        for _ in 0..INSTANCES_PER_COMMAND {
            let (index, first) = party.search;
            let Some(&slot) = party.slots.get(index).filter(|_| room(&party.members) > 0) else {
                return;
            };
            let shard = self.shards.get(slot);
            let Some((shard, id)) =
                shard.and_then(|it| Some((it, it.next_instance(first, !party.holds)?)))
            else {
                party.search = (index + 1, 0);
                continue;
            };
            party.search.1 = id + 1;
            let choice = shard.choose(id, party.filter, &self.context.network.streams);
            party.with_sockets += usize::from(choice == Choice::HasSockets);
            if choice == Choice::Goes {
                party.members.push(Member { slot: slot as u32, id });
                if party.holds {
                    self.shards.activate(slot).into_iter().for_each(|shard| shard.hold(id));
                }
            }
        }
    }

    /// Parks the members, which must be held, and adds those that are not ready for that to `found`.
    pub fn settle(&mut self, party: &mut Party) {
        self.context.now_ns = clock::now_ns();
        let end_ns = self.context.now_ns + PARKING_NS;
        while let Some((member, shard)) = party.current(&mut self.shards) {
            let is_patient = party.patience == Patience::WaitForBackends;
            if !shard.settle(member.id, is_patient, &mut self.context) {
                party.found.push(member);
                if party.patience == Patience::End {
                    shard.give_up_on(member.id, &mut self.context);
                }
            }
            party.next += 1;
            if clock::now_ns() > end_ns {
                return;
            }
        }
    }

    /// Writes the images of the members that are parked, at rest and not copied yet.
    pub fn export(&mut self, party: &mut Party) {
        let (limit, context) = (party.out.len() + BYTES_PER_COMMAND, &mut self.context);
        for _ in 0..INSTANCES_PER_COMMAND {
            let Some((Member { id, .. }, shard)) = party.current(&mut self.shards) else { return };
            // The id may have gone to another instance since `select`.
            if party.cursor.is_none()
                && shard.choose(id, party.filter, &context.network.streams) == Choice::Goes
                && let Some(record) = shard.record(id, context)
            {
                if record.image_size() > room(&party.out) {
                    party.room_needed = record.image_size();
                    return;
                }
                party.cursor = shard.begin_image(&record, &mut party.out);
            }
            if let Some(cursor) = &mut party.cursor {
                let most = BYTES_PER_COMMAND / size_of::<Line>();
                match shard.continue_image((id, cursor), most, &mut party.out, context) {
                    Some(false) => return,
                    Some(true) => party.whole = party.out.len(),
                    None => party.out.truncate(party.whole),
                }
                party.cursor = None;
            }
            party.next += 1;
            if party.out.len() >= limit {
                return;
            }
        }
    }

    /// Commits a move here: ends each member that is still what its image says, adds it to `found`,
    /// and gives up its pipes. The other members stay held.
    pub fn depart(&mut self, party: &mut Party) {
        for _ in 0..INSTANCES_PER_COMMAND {
            let Some((member, shard)) = party.current(&mut self.shards) else { return };
            if shard.can_depart(member.id) {
                loop {
                    if room(&party.out) < StreamRecord::MAX_SIZE || room(&party.pipes) == 0 {
                        return;
                    }
                    let take = |shard: &Shard, stream, streams: &mut Streams| {
                        write_stream((Some(shard), stream), streams, false, &mut party.out);
                        party.pipes.extend(streams.take_pipe(stream));
                    };
                    if !shard.give_up_pipe(member.id, &mut self.context, take) {
                        break;
                    }
                }
                shard.depart(member.id, party.peer, &mut self.context);
                party.found.push(member);
            }
            party.next += 1;
        }
    }

    /// Lets the members that are still here go on, and adds them to `found`.
    pub fn release(&mut self, party: &mut Party) {
        for _ in 0..INSTANCES_PER_COMMAND {
            let Some((member, shard)) = party.current(&mut self.shards) else { break };
            if shard.release(member.id, &mut self.context) {
                party.found.push(member);
            }
            party.next += 1;
        }
        self.context.network.streams.resume_put_off();
    }

    /// Writes all of a frozen worker's streams, and changes none.
    pub fn export_streams(&mut self, page: &mut StreamPage) {
        let streams = &self.context.network.streams;
        while room(&page.out) >= StreamRecord::MAX_SIZE && room(&page.sockets) > 0 {
            page.next = page.next.and_then(|first| streams.next_id(first));
            let Some(id) = page.next else { return };
            page.next = Some(id + 1);
            let socket = streams.descriptor(id);
            if socket.is_some() || streams.pipe(id).is_some() {
                let shard = streams.owner(id).and_then(|owner| self.shards.get(owner.slot));
                write_stream((shard, id), streams, true, &mut page.out);
                page.sockets.extend(socket);
            }
        }
    }
}
