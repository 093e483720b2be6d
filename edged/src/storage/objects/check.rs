//! Finds out whether an object store honours conditional writes, with a scratch object.
//!
//! A store that ignores a condition answers as if the condition held, so a host would acknowledge
//! writes to a partition that it has lost. No partition's head is written until a check has passed.

use super::{Condition, ObjectStore, Tag};
use crate::keys;
use crate::storage::threads::in_parallel;
use crate::storage::{Error, Result, lock};
use anyhow::anyhow;
use std::time::{Duration, Instant};

/// How many writers race for one tag.
const RACERS: [(); 3] = [(); 3];
/// How long a refusal stands before a partition's attempt to open checks again.
const RECHECK_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Outcome {
    ended: Instant,
    /// Once a store has been refused, only the whole check can pass it.
    is_refused: bool,
    problem: Option<String>,
}

impl ObjectStore {
    /// The whole check. Its race takes some stores seconds.
    pub(in crate::storage) fn check(&self) -> Result<()> {
        let result = self.probe(true);
        let mut last = lock(&self.last_check);
        // That the store is away says nothing against an earlier check.
        if !matches!(result, Err(Error::Unavailable(_))) {
            record(&mut last, &result);
        }
        result
    }

    /// Passes if a check has passed. Otherwise it checks now, without the race.
    pub(in crate::storage) fn ensure_checked(&self) -> Result<()> {
        let asked = Instant::now();
        let mut last = lock(&self.last_check);
        match &*last {
            Some(Outcome { problem: None, .. }) => return Ok(()),
            Some(Outcome { problem: Some(problem), ended, is_refused }) => {
                if *is_refused && ended.elapsed() < RECHECK_AFTER {
                    return Err(anyhow!("{problem}").into());
                }
                // Callers that have waited for one check share its answer.
                if *ended >= asked {
                    return Err(Error::Unavailable(problem.clone()));
                }
            }
            None => {}
        }
        let result = self.probe(last.as_ref().is_some_and(|it| it.is_refused));
        record(&mut last, &result);
        result
    }

    fn probe(&self, with_race: bool) -> Result<()> {
        // No tenant's name has an `@`.
        let folder = "@check/";
        let name = format!("{folder}{}", hex::encode(keys::random::<16>()?));
        let result = self.try_conditions(&name, with_race);
        if let Err(Error::Unavailable(_)) = result {
            return result;
        }
        let listed = result.and_then(|()| self.has_any(folder).map(drop));
        listed.and(self.retry(|| self.bucket.delete(&name)))
    }

    fn try_conditions(&self, name: &str, with_race: bool) -> Result<()> {
        let refuse = |fault: &str| -> Error {
            let advice = "A host pool needs a store that has conditional writes.";
            anyhow!("the object store {} {fault}.\n{advice}", self.url).into()
        };
        let must_land = |old: Option<&Tag>| {
            self.swap(name, b"", old)?.ok_or_else(|| refuse("refuses a valid conditional write"))
        };
        let must_fail = |condition: Condition, header: &str| {
            let sealed = self.sealer.seal(name, b"")?;
            match self.retry(|| self.bucket.put(name, &sealed, &condition))? {
                Some(_) => Err(refuse(&format!("ignores {header} on a conditional write"))),
                None => Ok(()),
            }
        };
        let first = must_land(None)?;
        must_fail(Condition::Absent, "If-None-Match")?;
        let second = must_land(Some(&first))?;
        must_fail(Condition::Matches(first), "If-Match")?;
        if self.read(name)?.is_none_or(|it| it.tag != second) {
            return Err(refuse("does not return what was last written"));
        }
        if with_race {
            let results = in_parallel(&RACERS, |()| self.swap(name, b"", Some(&second)));
            if results.iter().filter(|it| matches!(it, Ok(Some(_)))).count() > 1 {
                return Err(refuse("lets several conditional writes with one If-Match succeed"));
            }
            results.into_iter().try_for_each(|result| result.map(drop))?;
        }
        Ok(())
    }
}

fn record(last: &mut Option<Outcome>, result: &Result<()>) {
    let is_refused = match result {
        Ok(()) => false,
        Err(Error::Unavailable(_)) => last.as_ref().is_some_and(|it| it.is_refused),
        Err(_) => true,
    };
    let problem = result.as_ref().err().map(Error::to_string);
    *last = Some(Outcome { ended: Instant::now(), is_refused, problem });
}
