/* Tasks: functions that run at the end of an entry. A group has only a few, so one unsorted list
 * holds those that are scheduled. */
#include "gates.h"

bool rt_is_winding_down;
static struct task *scheduled;

void rt_task_schedule(struct task *task, uint64_t due_ns)
{
    if (!task->is_scheduled) {
        task->next = scheduled;
        task->due_ns = due_ns;
        task->stage = rt_control.stage;
        task->is_scheduled = true;
        scheduled = task;
    } else if (due_ns < task->due_ns) {
        task->due_ns = due_ns;
    }
}

/* When the task may run. The input gate looks for its own tasks when it opens. */
static uint64_t due_ns_of(const struct task *task)
{
    return task->is_event && rt_is_stage_held(task->stage) ? NEVER : task->due_ns;
}

/* Runs the first task that is due, and returns whether there was one. */
static bool run_next(bool only_events)
{
    for (struct task **link = &scheduled, *task; (task = *link); link = &task->next) {
        if (due_ns_of(task) > rt_control.clock.now_ns || (only_events && !task->is_event))
            continue;
        *link = task->next;
        task->is_scheduled = false;
        rt_control.stage = task->stage;
        task->run();
        rt_control.stage = glue_stages;
        return true;
    }
    return false;
}

void rt_tasks_run(void)
{
    while (run_next(false))
        glue_streams->pump();
}

bool rt_tasks_run_event(void)
{
    return run_next(true);
}

uint64_t rt_tasks_due_ns(void)
{
    uint64_t earliest = NEVER;
    for (const struct task *task = scheduled; task; task = task->next)
        earliest = due_ns_of(task) < earliest ? due_ns_of(task) : earliest;
    return earliest;
}

void rt_wind_down(void)
{
    rt_is_winding_down = true;
    for (struct task *task = scheduled; task; task = task->next)
        if (task->is_due_on_wind_down)
            task->due_ns = THIS_ENTRY;
}
