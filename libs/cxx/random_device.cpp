/* std::random_device, which in libc++ would read /dev/urandom. */
#include <fwp.h>
#include <limits>
#include <random>

std::random_device::random_device(const string &) : __f_(-1)
{
}

std::random_device::~random_device()
{
}

unsigned std::random_device::operator()()
{
    unsigned value;
    fwp_random(&value, sizeof value);
    return value;
}

double std::random_device::entropy() const noexcept
{
    return numeric_limits<unsigned>::digits;
}
