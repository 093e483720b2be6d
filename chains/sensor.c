/* A greenhouse's thermometer and valve. Both are simulated: it touches no hardware. */
#include "sensor.pb.h"
#include <string.h>

static struct Settings settings = {.has_offset_millicelsius = true, .has_label = true};
static uint32_t watered_ml;

/* From 18 to 24 degrees and back, every ten minutes. */
static int32_t simulate_millicelsius(void)
{
    int32_t second = (int32_t)(fwp_wall_ns() / 1000000000 % 600);
    return 18000 + 20 * (second < 300 ? second : 600 - second);
}

const char *Sensor_Read(const struct Empty *request, struct Reading *reply)
{
    (void)request;
    reply->millicelsius = simulate_millicelsius() + settings.offset_millicelsius;
    reply->simulated = true;
    reply->watered_ml = watered_ml;
    strcpy(reply->label, settings.label);
    return NULL;
}

const char *Sensor_Configure(const struct Settings *request, struct Settings *reply)
{
    if (request->offset_millicelsius < -5000 || request->offset_millicelsius > 5000)
        return "the offset must be within 5 degrees";
    if (request->has_offset_millicelsius)
        settings.offset_millicelsius = request->offset_millicelsius;
    if (request->has_label)
        strcpy(settings.label, request->label);
    *reply = settings;
    return NULL;
}

const char *Sensor_Water(const struct Dose *request, struct Total *reply)
{
    if (request->ml < 1 || request->ml > 1000)
        return "a dose is 1 to 1000 ml";
    reply->watered_ml = watered_ml += request->ml;
    return NULL;
}

FWP_STAGE(.on_message = Sensor_dispatch);
