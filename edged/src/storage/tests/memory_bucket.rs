//! An object store in memory, and hosts' links to it, which lose, delay and repeat requests.

use crate::storage::objects::{Bucket, Condition, Fault, Object, Page, Tag};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

/// Small, so that lists have several pages.
const PAGE_SIZE: usize = 5;

#[derive(Clone)]
pub enum Request {
    Get(String),
    List(String),
    Put(String, Vec<u8>, Condition),
    Delete(String),
}

impl Request {
    pub fn name(&self) -> &str {
        let (Self::Get(name) | Self::List(name) | Self::Put(name, ..) | Self::Delete(name)) = self;
        name
    }

    pub fn is_put_of_head(&self) -> bool {
        matches!(self, Self::Put(name, ..) if name.ends_with("/head"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Delivered,
    Lost,
    /// It is carried out, and the host does not hear so.
    Unanswered,
    /// The host gives up, and the request stays in `Contents::delayed`.
    Delayed,
    /// It is carried out twice, and the host gets the second answer.
    Repeated,
    /// It is carried out and answered, and a copy stays in `Contents::delayed`.
    Echoed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    IgnoresIfNoneMatch,
    IgnoresIfMatch,
}

#[derive(Default)]
pub struct Contents {
    pub objects: BTreeMap<String, Vec<u8>>,
    pub delayed: Vec<Request>,
    pub flaw: Option<Flaw>,
    /// The bytes of all PUTs but those of heads.
    pub run_bytes: usize,
    pub deleted_runs: usize,
}

fn tag_of(bytes: &[u8]) -> Tag {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

impl Contents {
    /// Carries out a request that changes something. Returns whether its condition held.
    pub fn apply(&mut self, request: &Request) -> bool {
        match request {
            Request::Get(_) | Request::List(_) => {}
            Request::Delete(name) => {
                let was_there = self.objects.remove(name).is_some();
                self.deleted_runs += usize::from(was_there && !name.starts_with('@'));
            }
            Request::Put(name, bytes, condition) => {
                let old = self.objects.get(name);
                let holds = match condition {
                    Condition::Always => true,
                    Condition::Absent => {
                        old.is_none() || self.flaw == Some(Flaw::IgnoresIfNoneMatch)
                    }
                    Condition::Matches(tag) => {
                        old.is_some_and(|old| tag_of(old) == *tag)
                            || self.flaw == Some(Flaw::IgnoresIfMatch)
                    }
                };
                if !holds {
                    return false;
                }
                self.run_bytes += if request.is_put_of_head() { 0 } else { bytes.len() };
                self.objects.insert(name.clone(), bytes.clone());
            }
        }
        true
    }

    /// Returns how many of the delayed requests took effect.
    pub fn deliver_delayed(&mut self) -> usize {
        std::mem::take(&mut self.delayed).iter().filter(|request| self.apply(request)).count()
    }
}

type Chooser = Arc<dyn Fn(&Request) -> Fate + Send + Sync>;

#[derive(Clone, Default)]
pub struct Link {
    contents: Arc<Mutex<Contents>>,
    chooser: Arc<Mutex<Option<Chooser>>>,
}

impl Link {
    /// Another host's link to the same store.
    pub fn another(&self) -> Self {
        Self { contents: self.contents.clone(), chooser: Arc::default() }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap()
    }

    /// `chooser` may block, which holds up only that request.
    pub fn choose(&self, chooser: impl Fn(&Request) -> Fate + Send + Sync + 'static) {
        *self.chooser.lock().unwrap() = Some(Arc::new(chooser));
    }

    pub fn mend(&self) {
        *self.chooser.lock().unwrap() = None;
    }

    fn send<T>(
        &self,
        request: Request,
        answer: impl FnOnce(&Contents, bool) -> T,
    ) -> Result<T, Fault> {
        let chooser = self.chooser.lock().unwrap().clone();
        let fate = chooser.map_or(Fate::Delivered, |choose| choose(&request));
        let mut contents = self.contents();
        if matches!(fate, Fate::Delayed | Fate::Echoed) {
            contents.delayed.push(request.clone());
        }
        if matches!(fate, Fate::Unanswered | Fate::Repeated) {
            contents.apply(&request);
        }
        if matches!(fate, Fate::Lost | Fate::Unanswered | Fate::Delayed) {
            return Err(Fault::Transient("does not answer".into()));
        }
        let has_held = contents.apply(&request);
        Ok(answer(&contents, has_held))
    }
}

impl Bucket for Link {
    fn get(&self, name: &str) -> Result<Option<Object>, Fault> {
        self.send(Request::Get(name.into()), |contents, _| {
            contents
                .objects
                .get(name)
                .map(|bytes| Object { bytes: bytes.clone(), tag: tag_of(bytes) })
        })
    }

    fn put(&self, name: &str, bytes: &[u8], condition: &Condition) -> Result<Option<Tag>, Fault> {
        let request = Request::Put(name.into(), bytes.into(), condition.clone());
        self.send(request, |_, has_held| has_held.then(|| tag_of(bytes)))
    }

    fn delete(&self, name: &str) -> Result<(), Fault> {
        self.send(Request::Delete(name.into()), |_, _| ())
    }

    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page, Fault> {
        self.send(Request::List(prefix.into()), |contents, _| {
            let is_wanted =
                |name: &&String| name.starts_with(prefix) && Some(name.as_str()) > token;
            let names: Vec<_> =
                contents.objects.keys().filter(is_wanted).take(PAGE_SIZE).cloned().collect();
            let next = names.get(PAGE_SIZE - 1).cloned();
            (names, next)
        })
    }
}
