/* The coordinator's failover among VOTERS processes, of which the first leads.
 *
 * Any step may be put off for ever, which stands for a process that is frozen or a network that is split. A link may end
 * at any time, and processes may die. No coordinator may commit a change that lacks one that was committed before, so
 * two sides of a split never both act. Defining a WITHOUT_ name removes a rule.
 *
 * It assumes what the timeouts give. A process can tell a link that its peer's death closed from one that fell silent. And
 * it relies on that for a shorter time than a new coordinator waits for it. */

#define TERMS 3
#define CHANGES 2
#define DEATHS 2
#define NONE VOTERS

typedef Copy { byte version; byte changes }  /* The version is 8 * term + index, and each change has a bit. */
typedef Voter {
  Copy copy;
  bool is_dead;
  byte leader;         /* That it has a link to. */
  byte promised = 1;
  bool saw_its_death;  /* Of its last leader, and lately. */
  byte term;           /* That it stands for, or leads in. */
  bool leads;
  bool has_proposed;
  byte agreeing;       /* A bit for each that has voted for it, or has its proposal. */
  byte known_dead;
  byte given_up;
  Copy state           /* The newest among those votes, or its proposal. */
}

Voter voters[VOTERS];
byte changes;
byte committed;
byte deaths;
byte dead;

#define V voters[_pid]
#define BIT(voter) (1 << (voter))
#define COUNT(bits) (((bits) & 1) + ((bits) >> 1 & 1) + ((bits) >> 2 & 1) + ((bits) >> 3 & 1))

#ifdef WITHOUT_WATCHING_VOTERS_DIE
#define AGREE_OR_DEAD (V.agreeing | dead)
#else
#define AGREE_OR_DEAD (V.agreeing | V.known_dead)
#endif
#define IS_AWAITED(other) (other < VOTERS && voters[other % VOTERS].leader == _pid && !(AGREE_OR_DEAD & BIT(other)))
#ifdef WITHOUT_LOSING_THE_OTHER_HALF
#define REST_ARE_LOST true
#else
#define REST_ARE_LOST !(IS_AWAITED(0) || IS_AWAITED(1) || IS_AWAITED(2) || IS_AWAITED(3))
#endif
#define HAS_HALF (2 * COUNT(AGREE_OR_DEAD) == VOTERS)
#ifdef WITHOUT_A_QUORUM_TO_COMMIT
#define COMMITS true
#else
#define COMMITS (2 * COUNT(AGREE_OR_DEAD) > VOTERS || (HAS_HALF && REST_ARE_LOST))
#endif

#ifdef WITHOUT_DEATHS_FOR_A_HALF
#define REST_ARE_DEAD true
#elif defined(WITHOUT_WATCHING_THE_LEADER_DIE)
#define REST_ARE_DEAD (2 * COUNT(dead & ~V.agreeing) == VOTERS)
#else
#define REST_ARE_DEAD (2 * COUNT(dead & ~V.agreeing) == VOTERS && V.saw_its_death)
#endif
#define ELECTS (2 * COUNT(V.agreeing) > VOTERS || (2 * COUNT(V.agreeing) == VOTERS && REST_ARE_DEAD))

#ifdef WITHOUT_KEEPING_PROMISES
#define MAY_FOLLOW(other) true
#else
#define MAY_FOLLOW(other) (voters[other].term >= V.promised)
#endif

#define HAS_NEWER(other) (V.copy.version > voters[other].state.version)
#ifdef WITHOUT_TAKING_THE_NEWEST
#define HAS_BETTER(other) false
#else
#define HAS_BETTER(other) HAS_NEWER(other)
#endif

#define VOTE_FOR(other) d_step { \
    other < VOTERS && !V.is_dead && V.leader == NONE && !voters[other].leads && voters[other].term > V.promised -> \
    V.promised = voters[other].term; \
    voters[other].agreeing = voters[other].agreeing | BIT(_pid); \
    if \
    :: HAS_BETTER(other) -> voters[other].state.version = V.copy.version; voters[other].state.changes = V.copy.changes \
    :: else \
    fi }
#define FOLLOW(other) d_step { \
    other < VOTERS && !V.is_dead && V.leader == NONE && voters[other].leads && !voters[other].is_dead && \
        voters[other].term >= V.copy.version / 8 && !(voters[other].given_up & BIT(_pid)) && MAY_FOLLOW(other) -> \
    V.leader = other }

active [VOTERS] proctype voter() {
  byte other;
  d_step { V.copy.version = 8; V.leads = (_pid == 0); V.term = V.leads; V.state.version = 8 * V.leads }
end:
  do
  :: d_step { !V.is_dead && V.leader != NONE && V.leader != _pid -> V.leader = NONE; V.saw_its_death = false }
  :: d_step {
       !V.is_dead && deaths < DEATHS ->
       V.is_dead = true;
       deaths++;
       dead = dead | BIT(_pid);
       for (other : 0 .. VOTERS - 1) {
         if
         :: other != _pid && voters[other].leader == _pid ->
            voters[other].leader = NONE;
            voters[other].saw_its_death = voters[other].saw_its_death || voters[other].copy.version / 8 == V.term
         :: other != _pid && V.leader == other -> voters[other].known_dead = voters[other].known_dead | BIT(_pid)
         :: else
         fi
       }
       other = 0
     }
  :: d_step {  /* It stands. */
       !V.is_dead && V.leader == NONE && V.term == 0 && V.promised < TERMS ->
       V.term = V.promised + 1;
       V.state.version = V.copy.version;
       V.state.changes = V.copy.changes
     }
  :: VOTE_FOR(0) :: VOTE_FOR(1) :: VOTE_FOR(2) :: VOTE_FOR(3)
  :: d_step {
       !V.is_dead && !V.leads && V.term > 0 && V.term == V.promised && ELECTS ->
       V.leads = true;
       V.leader = _pid;
       V.agreeing = 0;
       V.known_dead = (V.saw_its_death -> dead : 0);
       V.state.version = 8 * V.term
     }
  :: FOLLOW(0) :: FOLLOW(1) :: FOLLOW(2) :: FOLLOW(3)
  :: d_step {  /* It proposes. */
       !V.is_dead && V.leads && !V.has_proposed && changes < CHANGES ->
       V.has_proposed = true;
       V.state.version++;
       V.state.changes = V.state.changes | BIT(changes);
       changes++
     }
  :: d_step {  /* It takes its leader's proposal. */
       !V.is_dead && V.leader != NONE && voters[V.leader].has_proposed ->
       V.copy.version = voters[V.leader].state.version;
       V.copy.changes = voters[V.leader].state.changes;
       voters[V.leader].agreeing = voters[V.leader].agreeing | BIT(_pid)
     }
  :: d_step {
       !V.is_dead && V.has_proposed && (V.agreeing & BIT(_pid)) && COMMITS ->
       assert((V.state.changes & committed) == committed || (V.state.changes & committed) == V.state.changes);
       committed = committed | V.state.changes;
       V.given_up = V.given_up | (HAS_HALF -> 15 & ~AGREE_OR_DEAD : 0);
#ifndef WITHOUT_A_TIME_LIMIT_FOR_A_HALF
       for (other : 0 .. VOTERS - 1) {
         voters[other].saw_its_death = voters[other].saw_its_death && !(V.given_up & BIT(other))
       }
       other = 0;
#endif
       V.has_proposed = false;
       V.agreeing = 0
     }
  od
}
