/* One partition, its backups and a worker that sends each push again until it is answered.
 *
 * Any step may be put off for ever, which stands for a process that is dead, frozen or cut off. The coordinator may give
 * up any shard at any time, rightly or not, and that shard may never hear of it. election.pml shows that there is one
 * such coordinator. Defining a WITHOUT_ name removes a rule. */

#define SHARDS 3
#define PUSHES 2
#define REVISIONS 4
#define NONE SHARDS

typedef Placement { byte primary; byte backup = NONE; byte since }
typedef Copy { byte applied[PUSHES]; byte clock }
typedef Shard {
  Copy copy;
  byte revision;       /* The last that it has heard of. */
  bool leads;
  byte backup = NONE;  /* That it sends records to. */
  byte since;          /* Of the backup that it is, or has. */
  bool has_copied;
  bool says_whole;
  byte request;        /* One more than the push that it has been sent. */
  byte record;         /* One more than the push that its backup has yet to acknowledge. */
  bool has_ruled
}

Placement placements[REVISIONS];
byte revision;
bool is_whole = true;
bool is_given_up[SHARDS];
Shard shards[SHARDS];
byte acknowledged;  /* The worker's clock. */

#define NOW placements[revision]
#define S shards[_pid]
#define B shards[S.backup]

#ifdef WITHOUT_FENCING
#define FOLLOWS true
#else
#define FOLLOWS (!B.leads && B.since == S.since)
#endif

inline apply(to, push) {
  to.applied[push]++;
  to.clock = push + 1
}

active [SHARDS] proctype shard() {
  byte at;
end:
  do
  :: d_step {  /* It hears of the next placement. */
       S.revision < revision ->
       S.revision++;
       if
       :: placements[S.revision].primary == _pid && (!S.leads || S.since != placements[S.revision].since) ->
          S.leads = true;
          S.backup = placements[S.revision].backup;
          S.since = placements[S.revision].since;
          S.has_copied = false;
          S.says_whole = false;
          S.record = 0
       :: else
       fi
     }
  :: d_step {  /* It fills a new backup. */
       S.leads && S.backup != NONE && !S.has_copied && !B.leads && B.since < S.since ->
       for (at : 0 .. PUSHES - 1) { B.copy.applied[at] = S.copy.applied[at] }
       at = 0;
#ifndef WITHOUT_COPYING_CLOCKS
       B.copy.clock = S.copy.clock;
#endif
       B.since = S.since;
       S.has_copied = true;
       S.says_whole = true
     }
  :: d_step {  /* It rules on a push. */
       S.leads && S.request > 0 && !S.has_ruled ->
       S.has_ruled = true;
       if
#ifndef WITHOUT_SKIPPING_REPEATS
       :: S.copy.clock >= S.request
#endif
       :: else ->
          apply(S.copy, S.request - 1);
          S.record = (S.has_copied -> S.request : 0)
       fi
     }
  :: d_step {  /* Its backup takes the record. */
       S.record > 0 && FOLLOWS ->
       apply(B.copy, S.record - 1);
       S.record = 0
     }
#ifdef WITHOUT_ASKING_TO_DROP_A_BACKUP
  :: d_step { S.record > 0 -> S.record = 0; S.has_copied = false; S.backup = NONE }
#endif
  :: d_step {  /* It answers. */
#ifdef WITHOUT_WAITING_FOR_THE_BACKUP
       S.has_ruled ->
#else
       S.has_ruled && S.record == 0 ->
#endif
       acknowledged = (S.request > acknowledged -> S.request : acknowledged);
       S.request = 0;
       S.has_ruled = false
     }
  :: d_step {  /* The worker sends its push here, since it has heard that this is, or was, the primary. */
       S.leads && S.request == 0 && acknowledged < PUSHES -> S.request = acknowledged + 1
     }
  od
}

inline place(new_primary) {
  is_whole = false;
  placements[revision + 1].primary = new_primary;
  revision++;
  NOW.since = revision + 1;
  for (other : 0 .. SHARDS - 1) {
    if
    :: other != NOW.primary && !is_given_up[other] -> NOW.backup = other
    :: else
    fi
  }
  other = 0
}

active proctype coordinator() {
  byte other;
  d_step {
    NOW.backup = 1;
    NOW.since = 1;
    shards[0].leads = true;
    shards[0].backup = 1;
    shards[0].has_copied = true;
    shards[0].since = 1;
    shards[1].since = 1
  }
end:
  do
  :: d_step { !is_whole && shards[NOW.primary].says_whole && shards[NOW.primary].since == NOW.since -> is_whole = true }
  :: d_step {
#ifdef WITHOUT_A_WHOLE_BACKUP
       revision + 1 < REVISIONS && NOW.backup != NONE ->
#else
       revision + 1 < REVISIONS && is_whole ->
#endif
       is_given_up[NOW.primary] = true;
       place(NOW.backup)
     }
  :: d_step {
       revision + 1 < REVISIONS && NOW.backup != NONE ->
       is_given_up[NOW.backup] = true;
       place(NOW.primary)
     }
  od
}

#define HAS_ONCE(push) (shards[NOW.primary].copy.applied[push] <= 1 && \
                        (push >= acknowledged || shards[NOW.primary].copy.applied[push] == 1))

active proctype ledger() {
end:
  d_step { !(HAS_ONCE(0) && HAS_ONCE(1)) -> assert(false) }
}
