//! Queues of small numbers, from which any can be taken in constant time and without allocating.

const NONE: u32 = u32::MAX;

/// Its first number. Each is in at most one list of those that share their `Links`.
#[derive(Clone, Copy)]
pub struct List(u32);

impl Default for List {
    fn default() -> Self {
        Self(NONE)
    }
}

impl List {
    pub fn first(self) -> Option<u32> {
        (self.0 != NONE).then_some(self.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == NONE
    }
}

/// The numbers before and after each, in a circle. Only those that were used take memory.
pub struct Links(Vec<[u32; 2]>);

impl Links {
    pub fn new(capacity: usize) -> Self {
        Self(vec![[0; 2]; capacity])
    }

    pub fn last(&self, list: List) -> Option<u32> {
        list.first().map(|first| self.0[first as usize][0])
    }

    pub fn iter(&self, list: List) -> impl Iterator<Item = u32> {
        let after = move |&id: &u32| Some(self.0[id as usize][1]).filter(|&next| next != list.0);
        std::iter::successors(list.first(), after)
    }

    pub fn push(&mut self, list: &mut List, id: u32) {
        let last = self.last(*list).unwrap_or(id);
        list.0 = list.first().unwrap_or(id);
        self.0[id as usize] = [last, list.0];
        self.0[last as usize][1] = id;
        self.0[list.0 as usize][0] = id;
    }

    pub fn remove(&mut self, list: &mut List, id: u32) {
        let [before, after] = self.0[id as usize];
        self.0[before as usize][1] = after;
        self.0[after as usize][0] = before;
        if list.0 == id {
            list.0 = if after == id { NONE } else { after };
        }
    }

    pub fn pop(&mut self, list: &mut List) -> Option<u32> {
        list.first().inspect(|&first| self.remove(list, first))
    }
}
