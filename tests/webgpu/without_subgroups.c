/* A Vulkan driver that is lavapipe, except that it offers no subgroup operations.
 *
 * Software devices miscompute the provider's subgroup attention shader from 32 tokens on. Without subgroups,
 * the provider takes its shader for shared memory. LAVAPIPE is the path of the real driver. */
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vk_icd.h>

static PFN_vkGetPhysicalDeviceProperties2 lavapipe_properties;

static void *in_lavapipe(const char *symbol) { return dlsym(dlopen(LAVAPIPE, RTLD_NOW), symbol); }

static void get_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *properties) {
    lavapipe_properties(device, properties);
    for (VkBaseOutStructure *part = properties->pNext; part; part = part->pNext) {
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES) {
            ((VkPhysicalDeviceSubgroupProperties *)part)->supportedOperations = VK_SUBGROUP_FEATURE_BASIC_BIT;
        }
    }
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    PFN_vk_icdNegotiateLoaderICDInterfaceVersion negotiate = in_lavapipe(__func__);
    return negotiate(version);
}

PFN_vkVoidFunction vk_icdGetPhysicalDeviceProcAddr(VkInstance instance, const char *name) {
    PFN_vk_icdGetPhysicalDeviceProcAddr look_up = in_lavapipe(__func__);
    return look_up(instance, name);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    PFN_vk_icdGetInstanceProcAddr look_up = in_lavapipe(__func__);
    PFN_vkVoidFunction function = look_up(instance, name);
    if (function && strstr(name, "vkGetPhysicalDeviceProperties2") == name) {
        lavapipe_properties = (PFN_vkGetPhysicalDeviceProperties2)function;
        return (PFN_vkVoidFunction)get_properties;
    }
    return function;
}
