/* Answers each word with a result from one part of the C++ library, or crashes as the word asks. */
#include <algorithm>
#include <any>
#include <charconv>
#include <chrono>
#include <exception>
#include <filesystem>
#include <format>
#include <fstream>
#include <functional>
#include <fwp.h>
#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <ranges>
#include <regex>
#include <sstream>
#include <thread>
#include <unordered_map>
#include <vector>

using std::string;

namespace shop
{
struct Item {
    virtual ~Item() = default;
};
struct Book : Item {};
struct SoldOut : std::runtime_error {
    using runtime_error::runtime_error;
};

struct Till {
    [[gnu::noinline]] void sell(int count)
    {
        throw SoldOut(std::format("{} are too many", count)); /* sell */
    }
};
} // namespace shop

static const std::regex address(R"((\w+)@(\w+)\.org)");
static std::vector<int> history;
static thread_local string per_thread = "t";

static string containers()
{
    std::vector<int> numbers{3, 1, 2};
    std::sort(numbers.begin(), numbers.end());
    std::unordered_map<string, int> counts;
    for (int number : numbers | std::views::reverse)
        counts["sum"] = counts["sum"] * 10 + number;
    return std::to_string(counts.at("sum"));
}

static string streams()
{
    std::istringstream in("255 2.5");
    int whole;
    double part;
    in >> whole >> part;
    std::ostringstream out;
    out << std::hex << whole << ' ' << std::fixed << std::setprecision(2) << part;
    return out.str();
}

static string unwinding()
{
    string trail;
    try {
        std::shared_ptr<void> guard(nullptr, [&](void *) { trail += "unwound "; });
        try {
            shop::Till().sell(2);
        } catch (...) {
            std::rethrow_exception(std::current_exception());
        }
    } catch (const std::exception &error) {
        trail += error.what();
    }
    return trail;
}

template <typename Error> static string throws(auto function)
{
    try {
        function();
    } catch (const Error &) {
        return "thrown";
    }
    return "returned";
}

static const std::map<string, std::function<string()>> answers = {
    {"containers", containers},
    {"streams", streams},
    {"unwinding", unwinding},
    {"count", [] { return history.push_back(1), std::to_string(history.size()); }},
    {"thread_local", [] { return per_thread += "t"; }},
    {"regex", [] { return std::regex_replace("to ann@example.org", address, "$2/$1"); }},
    {"format", [] { return std::format("{:>4}|{:.3f}|{:#x}|{}", "a", 3.14159, 255, 1e100); }},
    {"date", [] { return std::format("{:%F}", std::chrono::sys_days(std::chrono::days(365))); }},
    {"now", [] { return std::format("{}", std::chrono::system_clock::now().time_since_epoch()); }},
    {"steady",
     [] { return std::to_string(std::chrono::steady_clock::now().time_since_epoch().count()); }},
    {"random", [] { return std::to_string(std::mt19937_64(std::random_device()())()); }},
    {"path", [] { return std::filesystem::path("/a/../b.txt").lexically_normal().string(); }},
    {"file", [] { return std::ifstream("/etc/passwd") ? "open" : "absent"; }},
    {"from_chars",
     [] {
         double value = 0;
         std::string_view text = "1.5e3";
         std::from_chars(text.data(), text.data() + text.size(), value);
         return std::format("{}", value);
     }},
    {"rtti",
     [] {
         std::unique_ptr<shop::Item> item = std::make_unique<shop::Book>();
         std::any boxed = item.get();
         return dynamic_cast<shop::Book *>(std::any_cast<shop::Item *>(boxed)) ? "book" : "item";
     }},
    {"lock",
     [] {
         static std::mutex mutex;
         static std::once_flag once;
         std::lock_guard lock(mutex);
         string result;
         std::call_once(once, [&] { result = "once"; });
         std::call_once(once, [&] { result = "twice"; });
         return result;
     }},
    {"aligned",
     [] {
         struct alignas(256) Wide {
             char byte;
         };
         static auto wide = std::make_unique<Wide>();
         volatile uintptr_t at = reinterpret_cast<uintptr_t>(wide.get());
         return std::to_string(at % 256);
     }},
    {"stoi", [] { return throws<std::invalid_argument>([] { return std::stoi("x"); }); }},
    {"thread", [] { return throws<std::system_error>([] { std::thread([] {}).join(); }); }},
    {"bad_alloc", [] { return throws<std::bad_alloc>([] { history.resize(1 << 28); }); }},
    {"print",
     [] {
         std::cout << "from cout " << 1.5 << std::endl;
         std::cerr << "from cerr\n";
         return "printed";
     }},
    {"uncaught", [] { return shop::Till().sell(3), ""; }},
    {"throw int", []() -> string { throw 7; }},
};

static void on_message(fwp_msg *msg)
{
    string reply = answers.at(string(msg->data, msg->data + msg->len))(); /* on_message */
    fwp_reply(msg, reply.data(), reply.size());
}

FWP_STAGE(.on_message = on_message);
